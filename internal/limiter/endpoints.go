package limiter

import (
	"hash/maphash"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxEndpoints = 1024 // of one server
	maxNames     = 64   // below one endpoint; more than that are values, such as users' names
	maxDepth     = 8    // segments of a path that are looked at

	// A name gets an endpoint once it is asked for this often within one period,
	// and loses it when nobody has for some periods.
	minHits, hitPeriod, idlePeriods = 4, 10 * time.Second, 6

	wildcard = "*"
)

// endpoints tells apart the endpoints of a server's mounted routers, whose patterns it does not know.
//
// They form a tree: a route, a method, and then one level for each segment of the path. A
// segment that looks like an ID, or is seldom asked for, goes to its level's wildcard. So
// /users/ann/orders and /users/bob/orders are one endpoint, and a scanner's paths, which do
// not repeat, get none of their own. Only idle endpoints are dropped, so no flood of paths can
// push out one that is in use. When the tree is full, a request counts against the longest
// prefix that it has.
//
// Finding an endpoint takes no lock and allocates nothing: the map is copied to be changed.
type endpoints struct {
	tree atomic.Pointer[map[branch]*endpoint]
	// hits counts the requests for branches that do not exist. A slot holds part of the hash of
	// a branch and a period, and the count in its low byte. A collision only delays an endpoint.
	hits [4096]atomic.Uint32

	mu      sync.Mutex // for changing the tree
	sweptIn int64      // a period
}

type branch struct {
	from    *Route
	segment string
}

type endpoint struct {
	Route

	usedIn atomic.Int64 // a period
}

func (t *endpoints) all() map[branch]*endpoint {
	if tree := t.tree.Load(); tree != nil {
		return *tree
	}
	return nil
}

// find returns the Route that a request counts against.
func (t *endpoints) find(root *Route, method, path string, now time.Duration) *Route {
	at, segment, period := root, method, int64(now/hitPeriod)
	for range maxDepth + 1 {
		var next *endpoint
		if !isID(segment) {
			next = t.follow(root, branch{at, segment}, period)
		}
		if next == nil {
			next = t.follow(root, branch{at, wildcard}, period)
		}
		if next == nil {
			break
		}
		if at, path = &next.Route, strings.TrimLeft(path, "/"); path == "" {
			break
		}
		segment, path, _ = strings.Cut(path, "/")
	}
	return at
}

// isID says whether a segment looks like a number, a date, a UUID or a token. "v2", "oauth2"
// and "shop.orders.v1.OrderService" do not.
func isID(segment string) bool {
	const maxWord, maxDottedName, maxDigits = 24, 80, 2
	if len(segment) > maxDottedName || len(segment) > maxWord && !strings.Contains(segment, ".") {
		return true
	}
	digits := 0
	for i := range len(segment) {
		if '0' <= segment[i] && segment[i] <= '9' {
			if digits++; i == 0 || digits > maxDigits {
				return true
			}
		}
	}
	return false
}

// follow returns the endpoint at the end of a branch, or nil if it has not earned one.
func (t *endpoints) follow(root *Route, b branch, period int64) *endpoint {
	e := t.all()[b]
	if e == nil && t.hit(b, period) {
		e = t.add(root, b, period)
	}
	if e != nil && e.usedIn.Load() != period {
		e.usedIn.Store(period)
	}
	return e
}

var hashSeed = maphash.MakeSeed()

// hit counts a request, and reports the one that makes minHits in this period.
func (t *endpoints) hit(b branch, period int64) bool {
	hash := (maphash.Comparable(hashSeed, b.from) ^ maphash.Comparable(hashSeed, period) ^ maphash.String(hashSeed, b.segment)) &^ 1
	if b.segment == wildcard { // one request counts for a name and then for the wildcard, so they must not share a slot
		hash++
	}
	slot, tag := &t.hits[hash%uint64(len(t.hits))], uint32(hash>>40)<<8
	count := slot.Load() ^ tag
	if count > minHits { // another branch's
		count = 0
	}
	slot.Store(tag | min(count+1, minHits))
	return count+1 == minHits
}

func (t *endpoints) add(root *Route, b branch, period int64) *endpoint {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sweep(period)
	old := t.all()
	if e := old[b]; e != nil || len(old) >= maxEndpoints {
		return e
	}
	siblings := 0
	for other := range old {
		if other.from == b.from {
			siblings++
		}
	}
	if siblings >= maxNames && b.segment != wildcard {
		return nil
	}

	b.segment = strings.Clone(b.segment) // or it would keep the whole request line alive
	e := &endpoint{Route: Route{limiter: root.limiter, name: root.name, critical: root.critical}}
	e.usedIn.Store(period)
	tree := map[branch]*endpoint{b: e}
	maps.Copy(tree, old)
	t.tree.Store(&tree)
	return e
}

// sweep drops the idle endpoints, once in a period. Their requests in flight keep their Routes.
func (t *endpoints) sweep(period int64) {
	if t.sweptIn == period {
		return
	}
	tree := maps.Clone(t.all())
	maps.DeleteFunc(tree, func(_ branch, e *endpoint) bool { return period-e.usedIn.Load() > idlePeriods })
	t.tree.Store(&tree)
	t.sweptIn = period
}
