package broker

import (
	"fmt"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
)

const supportedVersions = "2.10.29 or a later 2.10, or 2.11.9 or later"

// versionRisk says what to expect of a server version that we do not support,
// and is empty for the others.
func versionRisk(version string, clustered bool) string {
	var major, minor, patch int
	_, _ = fmt.Sscanf(version, "%d.%d.%d", &major, &minor, &patch) // what cannot be read stays 0, which is unsupported
	switch {
	case major > 2, major == 2 && (minor > 11 || minor == 11 && patch >= 9 || minor == 10 && patch >= 29):
		return ""
	case clustered && major == 2 && minor == 11 && patch < 7:
		return "the cluster can end a pull before its last deliveries, so a stop can strand messages until AckWait and still exit 0"
	default:
		return "it is not tested, so a stop may repeat or strand messages"
	}
}

// checkVersion warns of an unsupported server, unless the last one had the same version.
func (l *Link) checkVersion(conn *nats.Conn) {
	version := conn.ConnectedServerVersion()
	if version == "" { // the link is down again
		return
	}
	if was := l.serverVersion.Swap(&version); was != nil && *was == version {
		return
	}
	if risk := versionRisk(version, conn.ConnectedClusterName() != ""); risk != "" {
		l.log.Warn("this version of nats-server is not supported: upgrade it",
			zap.String("version", version), zap.String("supported", supportedVersions), zap.String("effect", risk))
	}
}
