package exposition

import (
	"fmt"

	"github.com/prometheus/otlptranslator"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
)

// AddCollected adds what a reader with the SDK's default aggregations has collected.
func (p *Page) AddCollected(collected metricdata.ResourceMetrics) {
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			addInstrument[int64](p, m)
			addInstrument[float64](p, m)
		}
	}
}

// addInstrument adds m if its numbers are of type N.
func addInstrument[N int64 | float64](p *Page, m metricdata.Metrics) {
	switch data := m.Data.(type) {
	case metricdata.Gauge[N]:
		for _, point := range data.DataPoints {
			p.addPoint(m, "gauge", point.Attributes, sample{value: float64(point.Value)})
		}
	case metricdata.Sum[N]:
		kind := "gauge"
		if data.IsMonotonic {
			kind = "counter"
		}
		for _, point := range data.DataPoints {
			p.addPoint(m, kind, point.Attributes, sample{value: float64(point.Value)})
		}
	case metricdata.Histogram[N]:
		for _, point := range data.DataPoints {
			var samples []sample
			var upTo float64 // a bucket of Prometheus's includes those below it
			for i, bound := range point.Bounds {
				upTo += float64(point.BucketCounts[i])
				samples = append(samples, sample{"_bucket", format(bound), upTo})
			}
			count := float64(point.Count)
			samples = append(samples, sample{"_bucket", "+Inf", count}, sample{"_sum", "", float64(point.Sum)}, sample{"_count", "", count})
			p.addPoint(m, "histogram", point.Attributes, samples...)
		}
	}
}

var metricTypes = map[string]otlptranslator.MetricType{
	"gauge": otlptranslator.MetricTypeGauge, "counter": otlptranslator.MetricTypeMonotonicCounter, "histogram": otlptranslator.MetricTypeHistogram,
}

// addPoint translates the names of an instrument and of its attributes.
func (p *Page) addPoint(m metricdata.Metrics, kind string, attributes attribute.Set, samples ...sample) {
	metricNamer, labelNamer := otlptranslator.MetricNamer{WithMetricSuffixes: true}, otlptranslator.LabelNamer{}
	name, err := metricNamer.Build(otlptranslator.Metric{Name: m.Name, Unit: m.Unit, Type: metricTypes[kind]})
	if err != nil {
		p.errs[m.Name] = err
		return
	}
	labels := map[string]string{}
	for _, kv := range attributes.ToSlice() {
		label, err := labelNamer.Build(string(kv.Key))
		if _, taken := labels[label]; err != nil || taken || label == "__name__" || label == "le" && kind == "histogram" {
			p.errs[name] = fmt.Errorf("the attribute %q gives no label of its own", kv.Key)
			return
		}
		labels[label] = fmt.Sprint(kv.Value.AsInterface())
	}
	p.add(name, kind, m.Description, labels, samples...)
}
