package exposition

import (
	"runtime"
	"time"

	"github.com/prometheus/procfs"
)

// started is when the package was initialised, which every system can tell.
var started = time.Now()

// AddProcess adds the figures of the Go runtime and, on a system with /proc, those of the process.
func (p *Page) AddProcess() {
	gauge := func(name, help string, value float64) { p.add(name, "gauge", help, nil, sample{value: value}) }
	counter := func(name, help string, value float64) { p.add(name, "counter", help, nil, sample{value: value}) }

	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	threads, _ := runtime.ThreadCreateProfile(nil)
	p.add("go_info", "gauge", "The version of Go.", map[string]string{"version": runtime.Version()}, sample{value: 1})
	p.add("go_gc_duration_seconds", "summary", "Pauses for garbage collection.", nil,
		sample{suffix: "_sum", value: float64(mem.PauseTotalNs) / 1e9}, sample{suffix: "_count", value: float64(mem.NumGC)})
	gauge("go_goroutines", "Goroutines that exist.", float64(runtime.NumGoroutine()))
	gauge("go_threads", "Threads that were created.", float64(threads))
	gauge("go_sched_gomaxprocs_threads", "GOMAXPROCS.", float64(runtime.GOMAXPROCS(0)))
	gauge("go_memstats_alloc_bytes", "Memory in heap objects.", float64(mem.Alloc))
	gauge("go_memstats_heap_alloc_bytes", "Memory in heap objects.", float64(mem.HeapAlloc))
	gauge("go_memstats_heap_inuse_bytes", "Memory in heap spans that are in use.", float64(mem.HeapInuse))
	gauge("go_memstats_heap_objects", "Objects on the heap.", float64(mem.HeapObjects))
	gauge("go_memstats_stack_inuse_bytes", "Memory in stacks.", float64(mem.StackInuse))
	gauge("go_memstats_next_gc_bytes", "The heap's size at which the next collection ends.", float64(mem.NextGC))
	gauge("go_memstats_sys_bytes", "Memory that the runtime has from the system.", float64(mem.Sys))
	counter("go_memstats_alloc_bytes_total", "Memory that was ever allocated on the heap.", float64(mem.TotalAlloc))
	counter("go_memstats_mallocs_total", "Objects that were ever allocated on the heap.", float64(mem.Mallocs))
	gauge("process_start_time_seconds", "When the process began, in Unix time.", float64(started.UnixMilli())/1e3)

	self, err := procfs.Self()
	if err != nil {
		return
	}
	if stat, err := self.Stat(); err == nil {
		counter("process_cpu_seconds_total", "CPU time, user and system.", stat.CPUTime())
		gauge("process_resident_memory_bytes", "Resident memory.", float64(stat.ResidentMemory()))
		gauge("process_virtual_memory_bytes", "Virtual memory.", float64(stat.VirtualMemory()))
	}
	if open, err := self.FileDescriptorsLen(); err == nil {
		gauge("process_open_fds", "Open file descriptors.", float64(open))
	}
	if limits, err := self.Limits(); err == nil {
		gauge("process_max_fds", "The limit on file descriptors.", float64(limits.OpenFiles))
	}
}
