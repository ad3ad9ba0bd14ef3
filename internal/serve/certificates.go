package serve

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

// CertificateConfig names a certificate's PEM files.
type CertificateConfig struct {
	Base              *tls.Config // the files' certificate is added to copies of it
	CertFile, KeyFile string
	Log               *zap.Logger
	Timers            Timers
}

// Certificates gives each handshake a TLS configuration with the certificate that is now
// in its files. It has no goroutine and watches nothing: a handshake reads the files if
// they have not been read for a while. It keeps the old certificate while the files do
// not make a valid pair, as halfway through their replacement.
type Certificates struct {
	config  CertificateConfig
	current atomic.Pointer[tls.Config]

	mu              sync.Mutex // held during a reload, which other handshakes do not wait for
	checked         time.Time
	certPEM, keyPEM []byte // as last read, whether valid or not
}

// LoadCertificates fails unless the files hold a valid pair now.
func LoadCertificates(config CertificateConfig) (*Certificates, error) {
	c := &Certificates{config: config}
	_, err := c.load()
	return c, err
}

// Current returns the configuration for one handshake.
func (c *Certificates) Current() *tls.Config {
	if c.mu.TryLock() {
		defer c.mu.Unlock()
		if time.Since(c.checked) >= c.config.Timers.Reload {
			c.reloadLocked()
		}
	}
	return c.current.Load()
}

// reloadLocked logs each change of the files once, whether it is good or bad.
func (c *Certificates) reloadLocked() {
	switch changed, err := c.load(); {
	case !changed:
	case err != nil:
		c.config.Log.Error("the TLS certificate's files changed and cannot be loaded, so the old certificate is still served",
			zap.String("certFile", c.config.CertFile), zap.String("keyFile", c.config.KeyFile), zap.Error(err))
	default:
		c.config.Log.Info("reloaded the TLS certificate", zap.String("certFile", c.config.CertFile))
	}
}

// load serves the files' certificate if it is valid. It compares contents, since
// a mounted secret changes by a swap of links that may keep times and sizes.
func (c *Certificates) load() (changed bool, err error) {
	c.checked = time.Now()
	certPEM, certErr := os.ReadFile(c.config.CertFile)
	keyPEM, keyErr := os.ReadFile(c.config.KeyFile)
	changed = c.current.Load() == nil || !bytes.Equal(certPEM, c.certPEM) || !bytes.Equal(keyPEM, c.keyPEM)
	c.certPEM, c.keyPEM = certPEM, keyPEM
	if err := cmp.Or(certErr, keyErr); err != nil || !changed {
		return changed, err
	}
	cert, err := tls.X509KeyPair(certPEM, keyPEM)
	if err != nil {
		return true, err
	}
	config := c.config.Base.Clone()
	config.Certificates = append([]tls.Certificate{cert}, config.Certificates...)
	c.current.Store(config)
	return true, nil
}
