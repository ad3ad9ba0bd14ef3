package doctest

import (
	"database/sql"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxfatal"
	"github.com/fxgrace/fxgrace/fxgrpc"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxops"
	"github.com/fxgrace/fxgrace/fxqueue"
	"github.com/fxgrace/fxgrace/fxqueue/outbox"
)

func TestTheTableOfOptionsIsTrue(t *testing.T) {
	type row struct{ variable, value string }
	rows, owner := map[string]row{}, ""
	for line := range strings.Lines(pages(t)[root+"/docs/options.md"]) {
		cells := strings.Split(strings.ReplaceAll(line, "`", ""), "|")
		if len(cells) != 7 || !strings.Contains(line, "`") {
			continue
		}
		for i := range cells {
			cells[i] = strings.TrimSpace(cells[i])
		}
		if cells[1] != "" {
			owner = cells[1]
		}
		variables := strings.Split(cells[3], ", else ")
		rows[owner+"."+cells[2]] = row{variables[0], cells[4]}
		for _, name := range variables {
			if name != "" {
				t.Setenv(name, "")
			}
		}
	}

	var all struct {
		fx.In

		Drain  fxdrain.Options
		Fatal  fxfatal.Options
		Health fxhealth.Options
		HTTP   fxhttp.Options
		Admin  fxhttp.AdminOptions
		Ops    fxops.Options
		GRPC   fxgrpc.Options
		Queue  fxqueue.Options
		Outbox outbox.Options
	}
	// The app is built and not started, so it opens no port and dials no broker.
	if err := fx.New(fx.NopLogger, fxdrain.Module, fxfatal.Module, fxhealth.Module, fxhttp.Module, fxops.Module, fxgrpc.Module, fxqueue.Module,
		outbox.Module, fx.Supply(new(sql.DB)), fx.Populate(&all)).Err(); err != nil {
		t.Fatal(err)
	}
	for module, options := range reflect.ValueOf(all).Fields() {
		if module.Anonymous {
			continue
		}
		for field, value := range options.Fields() {
			if !field.IsExported() {
				continue
			}
			name := module.Type.String() + "." + field.Name
			got, listed := rows[name]
			delete(rows, name)
			if d, err := time.ParseDuration(got.value); err == nil {
				got.value = d.String()
			}
			want := row{strings.Trim(field.Tag.Get("env"), "-"), fmt.Sprint(value)}
			if value.IsZero() || value.Kind() == reflect.Func { // the table has words for these
				want.value = got.value
			}
			if !listed || got != want {
				t.Errorf("%s: the table has %v, the code %v", name, got, want)
			}
		}
	}
	if len(rows) > 0 {
		t.Errorf("not in the code: %v", rows)
	}
}
