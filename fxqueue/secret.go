package fxqueue

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/fxgrace/fxgrace/fxqueue/internal/subject"
)

// People paste a credentials file where its path, a host or a name belongs.
// Settings are therefore checked here before any error or log line shows them.

// credentialShape matches what a credentials or key file is made of, whole or cut short.
var credentialShape = regexp.MustCompile(`(?i:s[oaunx][a-z2-7]{48,})|\bSUA[A-P][A-Z2-7]{16,}` + // an NKey seed
	`|\beyJ[\w-]{10,}` + // a JWT
	`|-{3,}\s*(?:BEGIN|END)|LS0tLS1CRUdJT`) // PEM, plain or in base64

// refuseCredentials checks a setting whose value we show.
func refuseCredentials(field, value string) error {
	if !credentialShape.MatchString(value) {
		return nil
	}
	return fmt.Errorf("%s seems to hold credentials, so it is not shown: put them in a file, and its path in NATS_CREDS", field)
}

// checkPublicName is subject.CheckName for a setting that may have been given a secret by mistake.
func checkPublicName(field, name string) error {
	if err := refuseCredentials(field, name); err != nil {
		return err
	}
	if subject.CheckName(field, name) != nil {
		return fmt.Errorf(`%s is not valid: use 1 to 255 bytes with no space and none of . * > / \`, field)
	}
	return nil
}

// hidePath takes the path out of the error of a file that could not be read. It
// keeps the part that exists on disk, which cannot be a pasted secret.
func hidePath(err error) error {
	failed, ok := errors.AsType[*fs.PathError](err)
	if !ok {
		return err
	}
	existing := failed.Path
	for filepath.Dir(existing) != existing {
		if _, err := os.Lstat(existing); err == nil {
			break
		}
		existing = filepath.Dir(existing)
	}
	if existing == failed.Path {
		return err
	}
	return fmt.Errorf("%w under %q: give the path of a file, not its contents (the rest of the value is not shown)", failed.Err, existing)
}
