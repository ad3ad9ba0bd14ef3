package fxqueue_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/internal/testkit"
)

// answer has the fields of every route's response.
type answer struct {
	Error, Next, ID, State, Subject, Reason, Note, Route, Scope string
	Letters, Consumers, Routes                                  []answer
	Attempts, Lag, OldestAgeSeconds                             int
	Replayed, Failed, Incomplete, Discarded                     int
	Time, Published                                             time.Time
	Data                                                        *string
	DataBase64, SubjectBase64                                   []byte
	Headers                                                     map[string][]string
	HeadersBase64                                               map[string][][]byte
}

// console calls the operator's routes over HTTP.
type console struct {
	t      *testing.T
	server *httptest.Server
}

func (a *app) console() console {
	server := httptest.NewServer(a.client.Handler())
	a.t.Cleanup(server.Close)
	return console{a.t, server}
}

func (c console) call(request string, wantStatus int) (a answer) {
	c.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	response, err := c.server.Client().Do(must(http.NewRequestWithContext(c.t.Context(), method, c.server.URL+"/queue"+path, nil)))
	ok(err)
	body := must(io.ReadAll(response.Body))
	ok(response.Body.Close())
	if response.StatusCode != wantStatus || response.Header.Get("Content-Type") != "application/json" || bytes.ContainsAny(body, "<>") {
		c.t.Fatalf("%s gave %d %s, want %d and JSON without markup", request, response.StatusCode, body, wantStatus)
	}
	ok(json.Unmarshal(body, &a))
	return a
}

// mendable rejects every message until it is mended.
type mendable struct {
	ledger
	mended atomic.Bool
}

func (m *mendable) consumer() fxqueue.Consumer {
	return billing(func(ctx context.Context, msg *fxqueue.Message) error {
		if !m.mended.Load() {
			return reject(ctx, msg)
		}
		return m.handle(ctx, msg)
	})
}

func TestAnOperatorListsReplaysAndDiscardsLetters(t *testing.T) {
	s, b := setup(t)
	b.send(5)
	var m mendable
	shipping := billing(reject)
	shipping.Name = "shipping"
	c := start(t, s.URL(), consume(m.consumer()), consume(shipping)).console()
	testkit.Until(t, "there are ten letters", func() bool { return len(c.call("GET /dead-letters", 200).Letters) == 10 })

	const mine = "?stream=ORDERS&consumer=billing"
	first := c.call("GET /dead-letters"+mine+"&limit=3&after=", 200)
	second := c.call("GET /dead-letters"+mine+"&limit=2&after="+first.Next, 200)
	if l := first.Letters[0]; len(first.Letters) != 3 || len(second.Letters) != 2 || second.Next != "" ||
		l.State != "complete" || l.Error != "card declined" || l.Attempts != 1 || l.Subject != "orders.new" || l.Time.Before(l.Published) || l.Published.IsZero() {
		t.Fatalf("the pages are %+v and %+v", first, second)
	}

	one := "/dead-letters/" + first.Letters[1].ID
	if got := c.call("POST "+one+"/replay", 422); !strings.Contains(got.Error, "card declined") {
		t.Errorf("a failed replay gave %+v", got)
	}
	if got := c.call("POST /dead-letters/replay"+mine, 422); got.Failed != 5 || got.Replayed != 0 {
		t.Errorf("a failed replay of all gave %+v", got)
	}
	m.mended.Store(true)
	c.call("POST "+one+"/replay", 200)
	c.call("POST "+one+"/replay", 404)
	c.call("DELETE /dead-letters/"+first.Letters[2].ID, 200)
	c.call("GET /dead-letters/"+first.Letters[2].ID, 404)
	replayed := c.call("POST /dead-letters/replay"+mine, 200).Replayed
	discarded := c.call("DELETE /dead-letters?stream=ORDERS&consumer=shipping", 200).Discarded
	if got := fmt.Sprint(replayed, discarded, m.order, b.stream("DEAD_LETTERS").State.Msgs); got != "3 5 [1 0 3 4] 0" {
		t.Errorf("replayed, discarded, order, left: %s", got)
	}
}

func TestALetterIsShownWholeAndAsJSON(t *testing.T) {
	s, b := setup(t)
	binary := &nats.Msg{Subject: "orders.\xff", Data: bytes.Repeat([]byte{0xff, 0, '<'}, 300_000), Header: nats.Header{"Raw": {"a", "\xfe"}}}
	markup := &nats.Msg{Subject: "orders.<b>", Data: []byte("<script>é</script>"), Header: nats.Header{"Note": {"<i>"}}}
	must(b.PublishMsg(t.Context(), binary))
	must(b.PublishMsg(t.Context(), markup))
	c := start(t, s.URL(), options(patient), consume(billing(reject))).console()
	b.awaitSettled()
	letters := c.call("GET /dead-letters", 200).Letters

	got := c.call("GET /dead-letters/"+letters[0].ID, 200)
	if got.Data != nil || !bytes.Equal(got.DataBase64, binary.Data) || string(got.SubjectBase64) != binary.Subject || string(got.HeadersBase64["Raw"][1]) != "\xfe" {
		t.Errorf("the binary letter has %d bytes, the subject %q and the headers %q", len(got.DataBase64), got.SubjectBase64, got.HeadersBase64)
	}
	got = c.call("GET /dead-letters/"+letters[1].ID, 200)
	if *got.Data != string(markup.Data) || got.Subject != markup.Subject || !slices.Equal(got.Headers["Note"], markup.Header["Note"]) || got.HeadersBase64 != nil {
		t.Errorf("the text letter is %+v", got)
	}
}

func TestBadInputGetsAClearAnswerAndChangesNothing(t *testing.T) {
	s, b := setup(t)
	b.send(2)
	var m mendable
	a := start(t, s.URL(), consume(m.consumer()))
	b.awaitSettled()
	m.mended.Store(true)
	c := a.console()
	page := c.call("GET /dead-letters?limit=1", 200)
	id := page.Letters[0].ID
	for _, tt := range []struct {
		request string
		status  int
		want    string
	}{
		{"GET /dead-letters/1", 400, "not a letter's ID"},
		{"DELETE /dead-letters/*", 400, "not a letter's ID"},
		{"DELETE /dead-letters/" + id + "%20", 400, "not a letter's ID"},
		{"POST /dead-letters/99999999999999999999-0000000000000000/replay", 400, "not a letter's ID"},
		{"DELETE /dead-letters/1-0000000000000000", 404, "no such letter"},
		{"DELETE /dead-letters/" + id + "-incomplete", 404, "no such letter"},
		{"POST /dead-letters/9" + id + "/replay", 404, "no such letter"},
		{"GET /dead-letters?limit=1000000", 400, "1 to 1000"},
		{"GET /dead-letters?limit=-1", 400, "1 to 1000"},
		{"GET /dead-letters?limit=0", 400, "1 to 1000"},
		{"GET /dead-letters?limit=ten", 400, "1 to 1000"},
		{"GET /dead-letters?after=7", 400, "Next"},
		{"GET /dead-letters?stream=ORDERS&after=" + page.Next, 400, "same stream"},
		{"GET /dead-letters?stream=%3E", 400, "the stream"},
		{"GET /dead-letters?state=broken", 400, "incomplete"},
		{"GET /dead-letters?stream=%zz", 400, "query"},
		{"DELETE /dead-letters", 400, "name a stream and a consumer"},
		{"DELETE /dead-letters?state=complete", 400, "name a stream and a consumer"},
		{"DELETE /dead-letters?stream=ORDERS&consumer=*", 400, "the consumer"},
		{"DELETE /dead-letters?stream=ORDERS&consumer=billing&state=", 400, "empty"},
		{"DELETE /dead-letters?stream=ORDERS&consumer=billing&stat=incomplete", 400, `no parameter "stat"`},
		{"DELETE /dead-letters?stream=ORDERS&consumer=billing&consumer=shipping", 400, "more than once"},
		{"POST /dead-letters/replay", 400, "stream and consumer"},
		{"POST /dead-letters/replay?stream=*&consumer=billing", 400, "the stream"},
		{"POST /dead-letters/replay?stream=ORDERS&consumer=biling", 404, "no such consumer"},
		{"POST /consumers/ORDERS/*/pause", 400, "the consumer"},
		{"POST /consumers/ORDERS/biling/pause", 404, "no such consumer"},
	} {
		if got := c.call(tt.request, tt.status).Error; !strings.Contains(got, tt.want) {
			t.Errorf("%s gave %q, want %q", tt.request, got, tt.want)
		}
	}

	inBody := httptest.NewRequest(http.MethodDelete, "/queue/dead-letters?stream=ORDERS&consumer=billing", strings.NewReader("state=incomplete"))
	fromPage := httptest.NewRequest(http.MethodPost, "/queue/consumers/ORDERS/billing/pause", nil)
	fromPage.Header.Set("Sec-Fetch-Site", "cross-site")
	for request, want := range map[*http.Request]int{inBody: 400, fromPage: 403} {
		w := httptest.NewRecorder()
		if a.client.Handler().ServeHTTP(w, request); w.Code != want {
			t.Errorf("%s gave %d", request.URL, w.Code)
		}
	}
	if handled, _ := m.count(); handled != 0 || b.stream("DEAD_LETTERS").State.Msgs != 2 || a.client.Consumers()[0].State != fxqueue.StateConsuming {
		t.Errorf("%d were handled, %d letters are left, and the consumer is %+v", handled, b.stream("DEAD_LETTERS").State.Msgs, a.client.Consumers())
	}
}

func TestTheRoutesListThemselvesAndPointOutAMistypedFilter(t *testing.T) {
	s, _ := setup(t)
	c := start(t, s.URL(), consume(billing(succeed))).console()
	if got := c.call("GET /", 200).Routes; len(got) != 9 || got[0].Route != "GET /queue/consumers" {
		t.Errorf("the routes are %+v", got)
	}
	for query, want := range map[string]bool{"": false, "stream=ORDERS": false, "consumer=billing": false, "stream=ORDER": true, "stream=ORDERS&consumer=biling": true} {
		if got := c.call("GET /dead-letters?"+query, 200).Note; (got != "") != want {
			t.Errorf("%q drew the note %q", query, got)
		}
	}
}

func TestTheRoutesWorkBeforeThereIsAStreamAndNameAMissingRight(t *testing.T) {
	url, b := restrictedServer(t, mayPublishOnly("$JS.API.STREAM.INFO.DEAD_LETTERS"))
	c := start(t, url).console()
	if got := c.call("GET /dead-letters", 200).Letters; got == nil || len(got) > 0 {
		t.Errorf("the list is %v", got)
	}
	c.call("GET /dead-letters/1-0000000000000000", 404)

	must(b.CreateStream(t.Context(), deadLetters))
	b.storePart(1, 1, 1, "NATS/1.0\r\n\r\n")
	if got := c.call("GET /dead-letters", 502).Error; !strings.Contains(got, "$JS.API.STREAM.MSG.GET.DEAD_LETTERS") {
		t.Errorf("the error is %q", got)
	}
}

func TestAFilterInTheBodyDiscardsNothing(t *testing.T) {
	s, b := setup(t)
	b.storeLetters(1)
	a := start(t, s.URL())
	const filter = "state=incomplete"
	// A body of unknown length is sent in chunks.
	for _, body := range []io.Reader{strings.NewReader(filter), io.MultiReader(strings.NewReader(filter))} {
		w := httptest.NewRecorder()
		a.client.Handler().ServeHTTP(w, httptest.NewRequest(http.MethodDelete, "/queue/dead-letters?stream=ORDERS&consumer=billing", body))
		if w.Code != http.StatusBadRequest || len(a.letters("")) != 1 {
			t.Errorf("a %T gave %d %s", body, w.Code, w.Body)
		}
	}
}
