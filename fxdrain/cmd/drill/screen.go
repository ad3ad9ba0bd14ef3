package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	width = 80

	bold, dim, red, green = "1", "2", "31", "32"
)

// screen writes to a terminal, or plainly to anything else.
type screen struct {
	w               io.Writer
	terminal, color bool
	shown           string // the status line
	err             error  // of the first write that failed
}

func newScreen(f *os.File) *screen {
	info, err := f.Stat()
	terminal := err == nil && info.Mode()&os.ModeCharDevice != 0 && os.Getenv("TERM") != "dumb"
	return &screen{w: f, terminal: terminal, color: terminal && os.Getenv("NO_COLOR") == ""}
}

func (s *screen) printf(format string, args ...any) {
	_, err := fmt.Fprintf(s.w, format, args...)
	s.err = cmp.Or(s.err, err)
}

func (s *screen) paint(style, text string) string {
	if !s.color {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

func (s *screen) mark(v verdict) string {
	switch v {
	case pass:
		return s.paint(green, "✓")
	case fail:
		return s.paint(red, "✗")
	}
	return s.paint(dim, "-")
}

func roundOf(n, total int) string {
	return fmt.Sprintf("round %*d/%d", len(strconv.Itoa(total)), n, total)
}

// progress tells of one round while it runs.
type progress struct {
	screen *screen
	round  string
}

// status shows what the round is doing, on a line that the next one replaces.
func (p progress) status(doing string) {
	s := p.screen
	if line := printable("  "+p.round+"  "+doing, width-1); s.terminal && line != s.shown {
		s.shown = line
		s.printf("\r\x1b[K%s", s.paint(dim, line))
	}
}

// hint prints a line that stays, also where there is no terminal.
func (p progress) hint(text string) {
	p.screen.clearStatus()
	p.screen.printf("  %s  %s\n", p.round, printable(text, 1000))
}

func (s *screen) clearStatus() {
	if s.shown != "" {
		s.shown = ""
		s.printf("\r\x1b[K")
	}
}

func (s *screen) round(r round, total int) {
	s.printf("%s %s  %s of %s requests failed, %s after %v\n",
		s.mark(r.Verdict), roundOf(r.Round, total), count(r.Failed), count(r.Requests), ending(r), r.Exited)
}

func ending(r round) string {
	if r.Killed {
		return "killed"
	}
	return fmt.Sprintf("exit %d", r.ExitCode)
}

func (s *screen) problem(err error) {
	if svc, ok := errors.AsType[*serviceError](err); ok {
		s.output(svc.output)
		if s.terminal {
			s.printf("\n")
		}
	}
	s.printf("%s %v\n", s.paint(red, "drill:"), err)
}

// output shows the last lines that the service wrote.
func (s *screen) output(text string) {
	if text = strings.TrimSpace(text); text == "" {
		return
	}
	s.printf("\n%s\n", s.paint(bold, "The service's output ends with"))
	lines := strings.Split(text, "\n")
	for _, line := range lines[max(0, len(lines)-15):] {
		s.printf("  %s\n", s.paint(dim, printable(colorCode.ReplaceAllString(line, ""), 1000)))
	}
}

var colorCode = regexp.MustCompile("\x1b\\[[0-9;]*m")

// printable shortens a line and keeps it from driving the terminal.
func printable(line string, limit int) string {
	runes := []rune(line)
	for i, r := range runes {
		if unicode.IsControl(r) {
			runes[i] = ' '
		}
	}
	if len(runes) > limit {
		runes = append(runes[:limit-1], '…')
	}
	return string(runes)
}

func (s *screen) json(rep report) {
	enc := json.NewEncoder(s.w)
	enc.SetIndent("", "  ")
	s.err = enc.Encode(rep)
}

func (s *screen) report(rep report, sig stopSignal) {
	worst, title := rep.worst(), "Timeline"
	if len(rep.Rounds) > 1 {
		which := map[verdict]string{pass: "the slowest", fail: "the first that failed"}[worst.Verdict]
		title = fmt.Sprintf("Timeline of round %d, %s", worst.Round, which)
	}
	s.printf("\n%s\n", s.paint(bold, title))
	s.timeline(worst, sig)

	s.printf("\n%s\n", s.paint(bold, "Checks"))
	for _, c := range rep.Checks {
		s.paragraph(fmt.Sprintf("  %s %-18s ", s.mark(c.Verdict), c.title), 23, c.Detail)
		for _, a := range c.Advice {
			s.paragraph("      "+s.paint(dim, "why")+"  ", 11, a.Cause)
			s.paragraph("      "+s.paint(bold, "fix")+"  ", 11, a.Fix)
		}
	}
	if rep.Verdict == pass {
		s.printf("\n%s\n", s.paint(bold+";"+green, "PASS"))
	} else {
		s.printf("\n%s\n", s.paint(bold+";"+red, "FAIL"))
	}
}

func (s *screen) timeline(r round, sig stopSignal) {
	type event struct {
		at   *millis
		what string
	}
	events := slices.DeleteFunc([]event{
		{new(millis(0)), sig.String() + " sent"},
		{r.NotReady, "readiness flipped"},
		{r.NotLive, "liveness failed"},
		{&r.Unrouted, "router stopped connecting"},
		{r.FirstSentAway, "first client sent away"},
		{r.LastSentAway, "last client sent away"},
		{r.LastAnswer, "last request answered"},
		{&r.ListenerClosed, "listener closed"},
		{&r.Exited, ending(r)},
	}, func(e event) bool { return e.at == nil })
	slices.SortStableFunc(events, func(a, b event) int { return cmp.Compare(*a.at, *b.at) })

	const span = 36
	end := max(*events[len(events)-1].at, 1)
	for _, e := range events {
		s.printf("  %7.3fs  %-26s %s●\n", time.Duration(*e.at).Seconds(), e.what, s.paint(dim, strings.Repeat("─", int(span**e.at/end))))
	}
}

// paragraph wraps text beside a label that is indent columns wide.
func (s *screen) paragraph(label string, indent int, text string) {
	var line string
	for word := range strings.FieldsSeq(text) {
		if line != "" && indent+len(line)+len(word) >= width {
			s.printf("%s%s\n", label, strings.TrimSpace(line))
			label, line = strings.Repeat(" ", indent), ""
		}
		line += word + " "
	}
	s.printf("%s%s\n", label, strings.TrimSpace(line))
}
