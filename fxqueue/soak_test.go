package fxqueue_test

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/internal/testkit"
)

// TestSoak mixes every kind of bad day on three nodes, with no Needs and no health check.
// SOAK_QUEUE_TIME makes it longer, and SOAK_QUEUE_SEED changes the messages and the order of events.
func TestSoak(t *testing.T) {
	if !testkit.Soak() {
		t.Skip("takes a minute; set SOAK=1")
	}
	length := must(time.ParseDuration(cmp.Or(os.Getenv("SOAK_QUEUE_TIME"), "0s")))
	seed := must(strconv.ParseUint(cmp.Or(os.Getenv("SOAK_QUEUE_SEED"), "1"), 10, 64))
	s := newSoak(t, seed)
	// The short run shares its machine with other tests, so it is not held to the clock.
	s.scale, s.longestWait = 1, testkit.Patience
	if length > 0 {
		s.scale, s.longestWait = 6, 10*time.Second
	}
	stopPublishing := s.publish(rand.New(rand.NewPCG(seed, 1)))
	defer stopPublishing()

	everyRound := []func(){s.rollingStop, s.kill, s.outage, s.slowFailures, s.crashingDeploy}
	for began, events := time.Now(), append(everyRound, s.crasher); ; events = everyRound {
		for _, i := range s.random.Perm(len(events)) {
			s.awaitProgress()
			s.wantNothingStranded()
			t.Log(time.Now().Format(time.TimeOnly), "after", s.events)
			events[i]()
		}
		if time.Since(began) > length {
			break
		}
	}
	s.onlyGood.Store(true) // the last bad messages need witnesses too
	s.awaitProgress()
	s.awaitFloor(s.broker.stream("ORDERS").State.LastSeq)
	actions, size := stopPublishing()
	for _, id := range s.slow {
		actions[id] = "fail"
	}
	actions["crasher"] = "exit"
	testkit.Until(t, "every message is settled", func() bool { return s.broker.finished("billing") })
	s.broker.awaitSettled()
	for _, replica := range s.replicas {
		s.stop(replica)
	}
	s.wantNothingStranded()

	handled, failed, letters := s.tally("handled"), s.tally("failed"), s.broker.deadLetterErrors()
	repeats := 0
	for id, action := range actions {
		repeats += max(handled[id]-1, 0)
		if !map[string]bool{
			"ok":   handled[id] > 0 && letters[id] == "",
			"fail": failed[id] >= soakAttempts && letters[id] == "declined",
			"exit": strings.Contains(letters[id], "the process crashed"),
		}[action] {
			t.Errorf("%s (%s) was handled %d times and failed %d times, and its letter says %q", id, action, handled[id], failed[id], letters[id])
		}
	}
	var waited time.Duration
	var longest note
	late := 0
	for _, n := range s.notes() {
		if published, first := s.timed[n.id]; first {
			wait := n.at.Sub(published)
			if wait > waited {
				waited, longest = wait, n
			}
			if wait > s.longestWait {
				late++
			}
			delete(s.timed, n.id)
		}
	}
	if late > 0 {
		t.Errorf("%d messages were late; %s waited %v for its first run, at %s", late, longest.id, waited, longest.at.Format(time.TimeOnly))
	}
	t.Logf("seed %d: %d messages of %d MB; %d handled, %d of them again after a kill or crash; %d dead letters; %d met an outage; the longest wait was %v; events %v",
		seed, len(actions), size/1e6, len(handled), repeats, len(letters), len(s.tally("unavailable")), waited.Round(time.Millisecond), s.events)
}

const soakAttempts = 3

type soak struct {
	*deployment
	broker   *broker
	random   *rand.Rand
	database string
	replicas []*testkit.Process
	events   map[string]int
	slow     []string // the messages of slowFailures

	scale       int // of the events' lengths
	longestWait time.Duration
	onlyGood    atomic.Bool
	// timed has the good messages' times of publishing. It leaves out those that meet a
	// backlog of first runs, or no working replica, which is while untimed is set.
	timed   map[string]time.Time
	untimed atomic.Bool

	answers *nats.Subscription // to all that replicas tell the server
	// Deliveries are numbered by the durable. Those up to accounted have each
	// been acked or handed back, or were made while a process could die with them.
	answered  map[uint64]bool
	accounted uint64
}

func newSoak(t *testing.T, seed uint64) *soak {
	cluster, b := setupCluster(t)
	s := &soak{
		broker: b, random: rand.New(rand.NewPCG(seed, 0)), database: filepath.Join(t.TempDir(), "database"),
		events: map[string]int{}, timed: map[string]time.Time{}, answered: map[uint64]bool{}, answers: must(b.Conn().SubscribeSync("$JS.ACK.>")),
	}
	ok(s.answers.SetPendingLimits(-1, -1))
	ok(os.WriteFile(s.database, nil, 0o600))
	s.deployment = newDeployment(t, testkit.Build(t, "./testdata/replica"), cluster.URL(),
		"WORKERS=4", "ACK_WAIT=5s", "DATABASE="+s.database, fmt.Sprint("QUEUE_MAX_ATTEMPTS=", soakAttempts))
	for range 3 {
		s.replicas = append(s.replicas, s.startConsuming())
	}
	return s
}

// publish stores up to 30 messages a second, of 100 bytes to 1 MB, most of them small.
// That fits well in the half of the workers' time that retries must leave.
func (s *soak) publish(random *rand.Rand) (stop func() (actions map[string]string, size int)) {
	actions, size := map[string]string{}, 0
	padding := bytes.Repeat([]byte("x"), 1e6)
	stopping := make(chan struct{})
	var publisher sync.WaitGroup
	publisher.Go(func() {
		for tick := time.Tick(time.Second / 30); ; {
			select {
			case <-tick:
			case <-stopping:
				return
			}
			id, action := fmt.Sprint("m", len(actions)), "ok"
			if random.IntN(20) == 0 && !s.onlyGood.Load() {
				action = "fail"
			} else if !s.untimed.Load() {
				s.timed[id] = time.Now()
			}
			n := min(int(100*math.Pow(1e4, 1.02*math.Pow(random.Float64(), 6))), len(padding))
			s.broker.instruct("orders.billing.new", id, action, random.IntN(150), padding[:n]...)
			actions[id], size = action, size+n
		}
	})
	end := sync.OnceFunc(func() { close(stopping); publisher.Wait() })
	return func() (map[string]string, int) { end(); return actions, size }
}

func (s *soak) startConsuming() *testkit.Process {
	replica := s.start()
	replica.Await(replicaStarted)
	return replica
}

func (s *soak) awaitProgress() { s.awaitHandled(len(s.tally("handled")) + 20 + s.random.IntN(40)) }

func (s *soak) rollingStop() {
	for i, old := range s.replicas {
		s.replicas[i] = s.startConsuming()
		s.stop(old)
		s.events["stops"]++
	}
}

func (s *soak) kill() {
	i := s.random.IntN(len(s.replicas))
	s.replicas[i].Signal(os.Kill)
	s.replicas[i].Wait()
	s.replicas[i] = s.startConsuming()
	s.events["kills"]++
	s.writeOff()
}

// outage lasts for a deploy and seconds more: many times what the retries of a message take.
func (s *soak) outage() {
	ok(os.Remove(s.database))
	s.rollingStop()
	time.Sleep(time.Duration(s.scale) * 2 * time.Second)
	ok(os.WriteFile(s.database, nil, 0o600))
	s.events["outages"]++
}

// slowFailures adds bad messages whose retries alone could take every worker, in a long run for over ten seconds.
func (s *soak) slowFailures() {
	s.untimed.Store(true)
	for range 15 * s.scale {
		s.slow = append(s.slow, fmt.Sprint("slow", len(s.slow)))
		s.broker.instruct("orders.billing.new", s.slow[len(s.slow)-1], "fail", 1000)
	}
	s.awaitDelivered()
	s.awaitDelivered() // and the messages that have queued behind their first runs
	s.untimed.Store(false)
	s.events["bursts of slow failures"]++
}

// crashingDeploy replaces every replica with a version that crashes on every message,
// and rolls that back. In a long run it lasts for more than four AckWaits.
func (s *soak) crashingDeploy() {
	s.untimed.Store(true)
	s.awaitFloor(s.broker.stream("ORDERS").State.LastSeq + 1) // or a timed message could meet the bad version
	broken := *s.deployment
	broken.env = append(slices.Clone(s.env), "BROKEN=true")
	for i, old := range s.replicas {
		s.stop(old)
		s.replicas[i] = broken.start()
	}
	for range 4 * s.scale {
		time.Sleep(time.Second)
		for i, replica := range s.replicas {
			if replica.Exited() {
				s.replicas[i] = broken.start()
				s.events["crashes of a bad version"]++
			}
		}
	}
	for i, replica := range s.replicas {
		if !replica.Exited() {
			replica.Signal(os.Kill)
		}
		replica.Wait()
		s.replicas[i] = s.startConsuming()
	}
	s.awaitFloor(s.broker.stream("ORDERS").State.LastSeq)
	s.untimed.Store(false)
	s.events["bad versions"]++
	s.writeOff()
}

// awaitDelivered waits until each message so far has been delivered, and awaitFloor until those up to a sequence are settled.
func (s *soak) awaitDelivered() {
	s.awaitPosition(s.broker.stream("ORDERS").State.LastSeq, func() uint64 { return s.broker.info().Delivered.Stream })
}

func (s *soak) awaitFloor(sequence uint64) {
	s.awaitPosition(sequence, func() uint64 { return s.broker.info().AckFloor.Stream })
}

// awaitPosition gives up on a position that has come to a halt, and not on one that is slow.
func (s *soak) awaitPosition(sequence uint64, position func() uint64) {
	pace := time.Tick(100 * time.Millisecond)
	for was := position(); was < sequence; was = position() {
		testkit.Until(s.t, fmt.Sprint("the durable moves on from ", was), func() bool { <-pace; return position() > was })
	}
}

func (s *soak) crasher() {
	s.broker.instruct("orders.billing.new", "crasher", "exit", 0)
	testkit.Until(s.t, "the crasher is set aside", func() bool {
		for i, replica := range s.replicas {
			if strings.Contains(replica.Output(), setAside) {
				return true
			}
			if replica.Exited() {
				s.replicas[i] = s.start()
				s.events["crashes"]++
			}
		}
		return false
	})
	if runs := s.tally("began")["crasher"]; runs > 4 || runs != s.events["crashes"] {
		s.t.Errorf("the crasher ran %d times, and the process crashed %d times", runs, s.events["crashes"])
	}
	s.writeOff()
}

// writeOff excuses the deliveries that a dead process may have taken with it.
func (s *soak) writeOff() {
	s.awaitProgress() // by then the server has dropped its last pull
	s.accounted = s.broker.info().Delivered.Consumer
}

// wantNothingStranded waits for an answer to each delivery so far. One that a
// stop had stranded would get none: it comes back under a new number.
func (s *soak) wantNothingStranded() {
	s.t.Helper()
	for last := s.broker.info().Delivered.Consumer; s.accounted < last; s.accounted++ {
		for giveUp := time.Now().Add(testkit.Patience); !s.answered[s.accounted+1]; {
			answer, err := s.answers.NextMsg(time.Until(giveUp))
			if err != nil || time.Now().After(giveUp) {
				s.t.Fatalf("delivery %d of %d was stranded, after %v", s.accounted+1, last, s.events)
			}
			if string(answer.Data) != "+WPI" {
				answer.Reply = answer.Subject
				s.answered[must(answer.Metadata()).Sequence.Consumer] = true
			}
		}
	}
}
