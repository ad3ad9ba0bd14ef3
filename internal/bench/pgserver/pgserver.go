//go:build unix

// Package pgserver runs PostgreSQL for a benchmark. Its superuser is "app".
package pgserver

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// Start runs a new database in dir, which also holds its only socket. flags are for the server.
func Start(dir, flags string) (stop func(), err error) {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/pg_ctl") // Debian keeps it off the PATH
	bin := "pg_ctl"
	if len(found) > 0 {
		bin = found[len(found)-1]
	}
	var as *syscall.Credential
	if os.Geteuid() == 0 { // PostgreSQL refuses root
		const nobody = 65534
		as = &syscall.Credential{Uid: nobody, Gid: nobody}
		if err := os.Chown(dir, nobody, nobody); err != nil {
			return nil, err
		}
	}
	control := func(args ...string) error {
		cmd := exec.Command(bin, append(args, "-D", "data")...)
		cmd.Dir, cmd.SysProcAttr = dir, &syscall.SysProcAttr{Credential: as}
		if out, err := cmd.CombinedOutput(); err != nil {
			return errors.Join(fmt.Errorf("pg_ctl %s, from the package postgresql: %s", args[0], out), err)
		}
		return nil
	}
	if err := control("init", "-o", "--no-sync --no-locale -U app -A trust"); err != nil {
		return nil, err
	}
	return func() { _ = control("stop", "-m", "immediate") }, control("start", "-l", "log", "-o", flags+" -h '' -k "+dir)
}
