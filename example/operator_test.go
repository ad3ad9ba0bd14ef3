package main

import (
	"strings"
	"testing"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxops"
)

func TestTheQueuesRoutesNeedTheToken(t *testing.T) {
	t.Parallel()
	const pause = "/queue/consumers/ORDERS/store/pause"
	a := start(t, config{}, fx.Decorate(func(fxops.Options) fxops.Options { return fxops.Options{Token: "correct-horse"} }))
	if got := send("POST", a.admin+pause, "", "Authorization", "Bearer wrong"); !strings.HasPrefix(got, "401") {
		t.Errorf("with a wrong token: %s", got)
	}
	if got := send("POST", a.api+pause, "", "Authorization", "Bearer correct-horse"); !strings.HasPrefix(got, "404") {
		t.Errorf("on the public port: %s", got)
	}
	a.await(a.admin+"/metrics", `fxgrace_queue_consumer_status{consumer="store",state="consuming",stream="ORDERS"} 1`)
	if got := send("POST", a.admin+pause, "", "Authorization", "Bearer correct-horse"); !strings.HasPrefix(got, "200") {
		t.Errorf("with the token: %s", got)
	}
	a.await(a.admin+"/metrics", `fxgrace_queue_consumer_status{consumer="store",state="paused",stream="ORDERS"} 1`)
}
