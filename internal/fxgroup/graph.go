package fxgroup

import (
	"reflect"
	"regexp"
	"slices"
	"strings"

	"go.uber.org/fx"
)

// Providers accounts for the constructors of a type in the whole app. A value group
// cannot: it lacks, in silence, what fx.Private hides and what was never put in it.
type Providers struct {
	// InGroup is how many provide to the group. If it has fewer values than this,
	// fx.Private hides some. The graph does not name annotated constructors. One that
	// flattens a slice into the group counts once, however long the slice.
	InGroup int
	// Unused describes the results that are the type, a pointer to it or a slice
	// of it, are not in the group, and are taken by no constructor.
	Unused []string
}

// The lines of fx.DotGraph that describe a constructor, in the order that they come.
// Their indentation differs between versions of dig.
var (
	packageLine     = regexp.MustCompile(`^\s+label = "(.*)";$`)
	constructorLine = regexp.MustCompile(`^\s+constructor_\d+ \[.*label="(.*)"\];$`)
	resultLine      = regexp.MustCompile(`^\s+"((?:\*|\[\])*([^"\[]+)(?:\[name=[^"]*\])?)(?:\[group=([^"]*)\]\d+)?" \[`)
)

// ProvidersOf reads the constructors of T from the app's graph.
func ProvidersOf[T any](graph fx.DotGraph, group string) Providers {
	var p Providers
	var pkg, constructor string
	want := reflect.TypeFor[T]().String()
	for line := range strings.SplitSeq(string(graph), "\n") {
		if m := packageLine.FindStringSubmatch(line); m != nil {
			pkg = m[1]
		} else if m := constructorLine.FindStringSubmatch(line); m != nil {
			constructor = pkg + "." + m[1]
		} else if m := resultLine.FindStringSubmatch(line); m != nil {
			node, element, itsGroup := m[1], m[2], m[3]
			if itsGroup == group && node == want {
				p.InGroup++
			} else if element == want && !isTaken(graph, node, itsGroup) {
				p.Unused = append(p.Unused, describe(node, itsGroup, constructor))
			}
		}
	}
	slices.Sort(p.Unused)
	return p
}

// isTaken says whether a constructor has a parameter for a result.
func isTaken(graph fx.DotGraph, node, group string) bool {
	if group != "" {
		node = "[type=" + node + " group=" + group + "]"
	}
	return strings.Contains(string(graph), ` -> "`+node+`" [ltail=`)
}

func describe(node, group, constructor string) string {
	if group != "" {
		node += "[group=" + group + "]"
	}
	if strings.HasPrefix(constructor, "reflect.") { // made by fx.Annotate or fx.Supply
		return node
	}
	return node + " from " + constructor
}
