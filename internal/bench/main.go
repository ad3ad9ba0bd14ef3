// Bench measures fxgrace against its peers and prints Markdown tables.
//
//	go run -C internal/bench . [http] [outbox] [overload] [queue] [stops]
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"runtime"
)

func main() {
	areas := os.Args[1:]
	if len(areas) == 0 {
		areas = []string{"http", "outbox", "overload", "queue", "stops"}
	}
	fmt.Printf("%s %s/%s, %d cores\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU())
	for _, area := range areas {
		fmt.Printf("\n## %s\n\n", area)
		// Each area is its own program, so that none is measured with another's heap.
		cmd := exec.Command("go", "run", "./"+area)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := cmd.Run(); err != nil {
			log.Fatalf("%s: %v", area, err)
		}
	}
}
