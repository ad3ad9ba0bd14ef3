package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/fx"

	"github.com/fxgrace/fxgrace/fxhttp"
	"github.com/fxgrace/fxgrace/fxqueue"
)

const importSubject = "orders.import"

// imports takes a file of orders from another system, and stores them in a job that may outlast a deploy.
var imports = fx.Provide(fxqueue.AsStream(newImportStream), fxqueue.AsConsumer(newImportConsumer), fxhttp.AsRoute(newImportRoute))

func newImportStream() fxqueue.Stream {
	return fxqueue.Stream{Config: jetstream.StreamConfig{Name: "IMPORTS", Subjects: []string{importSubject}, Retention: jetstream.WorkQueuePolicy}}
}

// newImportRoute takes the whole file or none of it.
func newImportRoute(queue *fxqueue.Client) fxhttp.Route {
	accept := func(w http.ResponseWriter, r *http.Request) error {
		file, err := io.ReadAll(r.Body)
		if err != nil {
			return err
		}
		if _, err := readImport(file); err != nil {
			return &fxhttp.Error{Status: http.StatusBadRequest, Code: "invalid_import", Message: err.Error()}
		}
		if _, err := queue.Publish(r.Context(), fxqueue.Outgoing{Subject: importSubject, Data: file}); err != nil {
			return err
		}
		w.WriteHeader(http.StatusAccepted)
		return nil
	}
	return fxhttp.Route{Pattern: "POST /imports", Handler: fxhttp.HandlerFunc(accept), MaxBodyBytes: 512 << 10, MaxInFlight: 4}
}

// newImportConsumer's progress is the number of orders that it has stored.
func newImportConsumer(s *store) fxqueue.Consumer {
	handle := func(ctx context.Context, m *fxqueue.Message) error {
		orders, err := readImport(m.Data)
		if err != nil {
			return fxqueue.Permanent(err)
		}
		done, _ := strconv.Atoi(string(m.Progress)) // 0 on the first run
		for ; done < len(orders); done++ {
			if err := s.save(ctx, orders[done]); err != nil {
				return err
			}
			// Once a stop has begun this returns an error, and the next process goes on from here.
			if err := m.Checkpoint(ctx, []byte(strconv.Itoa(done+1))); err != nil {
				return err
			}
		}
		return nil
	}
	return fxqueue.Consumer{Stream: "IMPORTS", Name: "import", Workers: 1, Needs: []string{databaseCheck}, Handle: handle}
}

// readImport parses one order on each line that is not blank.
func readImport(file []byte) (orders []order, err error) {
	for i, line := range bytes.Split(file, []byte("\n")) {
		if len(bytes.TrimSpace(line)) == 0 {
			continue
		}
		o, err := readOrderWithID(line)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
		orders = append(orders, o)
	}
	if len(orders) == 0 {
		return nil, errors.New("expected an order on each line")
	}
	return orders, nil
}
