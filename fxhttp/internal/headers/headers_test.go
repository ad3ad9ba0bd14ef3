package headers

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestAHeldStatusHasItsOwnHeadersAndLeavesLaterOnesForTrailers(t *testing.T) {
	w := httptest.NewRecorder()
	h := w.Header()
	h.Set("Early", "1")
	held := Hold(h)
	h.Set("Early", "2")
	h.Set("Late", "1")
	held.WriteHeader(w, http.StatusCreated)
	sent := w.Result()
	defer sent.Body.Close()
	if got, want := fmt.Sprint(sent.StatusCode, sent.Header, h), "201 map[Early:[1]] map[Early:[2] Late:[1]]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestACopySharesNothing(t *testing.T) {
	from, to := http.Header{"A": {"1"}}, http.Header{}
	Copy(to, from)
	if from["A"][0] = "2"; to.Get("A") != "1" || Same(to, from) || !Same(to, to) {
		t.Errorf("the copy is %v", to)
	}
}

func TestIsEventStream(t *testing.T) {
	for contentType, want := range map[string]bool{"text/event-stream": true, "Text/Event-Stream ; charset=utf-8": true, "text/event-streams": false, "": false} {
		if IsEventStream(http.Header{"Content-Type": {contentType}}) != want {
			t.Errorf("%q is not %t", contentType, want)
		}
	}
}
