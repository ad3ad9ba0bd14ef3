// Package exposition writes metrics in Prometheus's text format, version 0.0.4, under the names
// that OpenTelemetry's exporter and client_golang's collectors give them. It stands in for those
// two because importing either registers /debug/vars on http.DefaultServeMux.
// It writes no exemplars, no native histograms and no labels for an instrument's scope.
package exposition

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// ContentType is that of [Page.Bytes].
const ContentType = "text/plain; version=0.0.4; charset=utf-8"

// Page gathers the answer to one scrape. Prometheus refuses a whole page for one bad line, so
// what cannot be written is left out, and [Page.Err] says why. A Page is for one goroutine.
type Page struct {
	families map[string]*family
	errs     map[string]error // the last of each metric
}

// family is the series that share a name.
type family struct {
	kind, help string
	series     map[string][]byte // the lines of each, by its labels
}

// sample is one line of a series. A histogram has several, which differ in suffix and in the label le.
type sample struct {
	suffix, le string
	value      float64
}

// NewPage returns an empty page.
func NewPage() *Page { return &Page{families: map[string]*family{}, errs: map[string]error{}} }

var (
	escapeHelp  = strings.NewReplacer(`\`, `\\`, "\n", `\n`)
	escapeValue = strings.NewReplacer(`\`, `\\`, "\n", `\n`, `"`, `\"`)
)

// add adds one series. The name and the labels' names must be valid.
func (p *Page) add(name, kind, help string, labels map[string]string, samples ...sample) {
	f := p.families[name]
	if f == nil {
		f = &family{kind: kind, help: escapeHelp.Replace(strings.ToValidUTF8(help, "\ufffd")), series: map[string][]byte{}}
		p.families[name] = f
	}
	var pairs []string
	for _, label := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, label+`="`+escapeValue.Replace(strings.ToValidUTF8(labels[label], "\ufffd"))+`"`)
	}
	key := strings.Join(pairs, ",")
	if f.kind != kind || f.series[key] != nil {
		p.errs[name] = errors.New("two instruments have this name")
		return
	}
	for _, s := range samples {
		all := key
		if s.le != "" {
			all = strings.TrimPrefix(key+`,le="`+s.le+`"`, ",")
		}
		if all != "" {
			all = "{" + all + "}"
		}
		f.series[key] = fmt.Appendf(f.series[key], "%s%s%s %s\n", name, s.suffix, all, format(s.value))
	}
}

func format(value float64) string { return strconv.FormatFloat(value, 'g', -1, 64) }

// Bytes returns the page, sorted by name and then by labels.
func (p *Page) Bytes() (text []byte) {
	for _, name := range slices.Sorted(maps.Keys(p.families)) {
		f := p.families[name]
		text = fmt.Appendf(text, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, f.help, f.kind)
		for _, key := range slices.Sorted(maps.Keys(f.series)) {
			text = append(text, f.series[key]...)
		}
	}
	return text
}

// Err names the metrics of which something was left out.
func (p *Page) Err() error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(p.errs)) {
		errs = append(errs, fmt.Errorf("%s: %w", name, p.errs[name]))
	}
	return errors.Join(errs...)
}
