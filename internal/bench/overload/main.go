//go:build unix

// Overload measures the adaptive limits under more load than a service can take, in about six minutes.
//
//	go run -C internal/bench ./overload [-for 25s] [-rows regexp] [cpu] [background] [postgres] [peers]
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"time"
)

var (
	length   = flag.Duration("for", 25*time.Second, "how long each overload on real sockets lasts")
	only     = regexp.MustCompile("")
	adaptive = flag.Bool("adaptive", true, "false measures the service on real sockets without its adaptive limits")
)

func main() {
	if os.Getenv(childVariable) != "" {
		serve()
		return
	}
	flag.TextVar(only, "rows", regexp.MustCompile(""), "a regexp of the cpu and postgres rows to run")
	flag.Parse()
	parts := map[string]func() error{"cpu": cpu, "background": background, "postgres": postgres, "peers": peers}
	names := flag.Args()
	if len(names) == 0 {
		names = []string{"cpu", "background", "postgres", "peers"}
	}
	for _, name := range names {
		if parts[name] == nil {
			log.Fatalf("there is no benchmark %q: use cpu, background, postgres or peers", name)
		}
		if err := parts[name](); err != nil {
			log.Fatalf("%s: %v", name, err)
		}
		fmt.Println()
	}
}

func yes(met bool) string {
	if met {
		return "yes"
	}
	return "no"
}
