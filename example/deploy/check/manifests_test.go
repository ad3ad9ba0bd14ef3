package check

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"testing"
	"time"

	"go.uber.org/fx"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/fxgrace/fxgrace/fxdrain"
	"github.com/fxgrace/fxgrace/fxhealth"
	"github.com/fxgrace/fxgrace/fxhttp"
)

func read(t *testing.T, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(filepath.FromSlash(path))
	if err != nil {
		t.Fatal(err)
	}
	return text
}

// decode refuses unknown, miscased and repeated fields, as the API server can.
func decode[T runtime.Object](t *testing.T, file string) T {
	t.Helper()
	scheme := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(appsv1.AddToScheme, corev1.AddToScheme, policyv1.AddToScheme)
	if err := builder.AddToScheme(scheme); err != nil {
		t.Fatal(err)
	}
	obj, _, err := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer().Decode(read(t, "../"+file), nil, nil)
	if err != nil {
		t.Fatalf("%s: %v", file, err)
	}
	return obj.(T)
}

// pod is the Deployment's one container, and the options that it would run with.
type pod struct {
	deployment *appsv1.Deployment
	corev1.Container

	drain  fxdrain.Options
	health fxhealth.Options
	http   fxhttp.Options
	admin  fxhttp.AdminOptions
}

func newPod(t *testing.T) (p pod) {
	p.deployment = decode[*appsv1.Deployment](t, "deployment.yaml")
	p.Container = p.deployment.Spec.Template.Spec.Containers[0]

	options := []any{&p.drain, &p.health, &p.http, &p.admin}
	t.Setenv("PORT", "")
	for _, o := range options {
		for field := range reflect.TypeOf(o).Elem().Fields() {
			t.Setenv(field.Tag.Get("env"), "")
		}
	}
	for _, v := range p.Env {
		t.Setenv(v.Name, v.Value)
	}
	if err := fx.New(fx.NopLogger, fxdrain.Module, fxhealth.Module, fxhttp.Module, fxhttp.Admin, fx.Populate(options...)).Err(); err != nil {
		t.Fatal(err)
	}
	return p
}

// addr resolves a reference to one of the container's ports.
func (p pod) addr(ref intstr.IntOrString) string {
	for _, port := range p.Ports {
		if ref == intstr.FromString(port.Name) || ref == intstr.FromInt32(port.ContainerPort) {
			return fmt.Sprintf(":%d", port.ContainerPort)
		}
	}
	return "no port " + ref.String()
}

func seconds[N int32 | int64](n N) time.Duration { return time.Duration(n) * time.Second }

func TestProbesAskTheAdminPort(t *testing.T) {
	p := newPod(t)
	for path, probe := range map[string]*corev1.Probe{
		p.health.StartupPath: p.StartupProbe,
		p.health.LivePath:    p.LivenessProbe,
		p.health.ReadyPath:   p.ReadinessProbe,
	} {
		if got, want := p.addr(probe.HTTPGet.Port)+probe.HTTPGet.Path, p.admin.Addr+path; got != want {
			t.Errorf("a probe asks %s, want %s", got, want)
		}
		if probe.PeriodSeconds == 0 || probe.FailureThreshold == 0 {
			t.Errorf("%s: give periodSeconds and failureThreshold, which the budget depends on", path)
		}
	}
}

func TestTheBudgetFits(t *testing.T) {
	p := newPod(t)
	if grace := seconds(*p.deployment.Spec.Template.Spec.TerminationGracePeriodSeconds); grace < p.drain.Timeout+5*time.Second {
		t.Errorf("the grace period of %v does not leave 5s after the timeout of %v", grace, p.drain.Timeout)
	}
	if p.Lifecycle != nil {
		t.Error("a preStop hook would spend the grace period before fxdrain's clock starts")
	}
	toFail := func(probe *corev1.Probe) time.Duration { return seconds(probe.PeriodSeconds * probe.FailureThreshold) }
	if got := toFail(p.ReadinessProbe); got+time.Second > p.drain.Delay {
		t.Errorf("readiness takes %v to fail, which is not a second inside the %v that a fatal error allows it", got, p.drain.Delay)
	}
	if got := toFail(p.StartupProbe); got <= fx.DefaultTimeout {
		t.Errorf("the startup probe gives up after %v, before fx does", got)
	}
}

func TestRolloutsAndEvictionsLeaveAPodServing(t *testing.T) {
	spec := newPod(t).deployment.Spec
	if r := spec.Strategy.RollingUpdate; *r.MaxUnavailable != intstr.FromInt32(0) || r.MaxSurge.IntValue() < 1 {
		t.Errorf("the rollout %v stops a pod before its replacement is ready", r)
	}
	budget := decode[*policyv1.PodDisruptionBudget](t, "disruption-budget.yaml").Spec
	if n := budget.MaxUnavailable.IntValue(); n < 1 || n >= int(*spec.Replicas) {
		t.Errorf("%d of %d pods may be evicted, want some but not all", n, *spec.Replicas)
	}
	for kind, selector := range map[string]*metav1.LabelSelector{
		"Deployment":          spec.Selector,
		"PodDisruptionBudget": budget.Selector,
		"Service":             {MatchLabels: decode[*corev1.Service](t, "service.yaml").Spec.Selector},
	} {
		if s, err := metav1.LabelSelectorAsSelector(selector); err != nil || s.Empty() || !s.Matches(labels.Set(spec.Template.Labels)) {
			t.Errorf("the %s does not select the pods: %v", kind, err)
		}
	}
}

func TestTheServiceExposesOnlyTheAPI(t *testing.T) {
	p := newPod(t)
	if ports := decode[*corev1.Service](t, "service.yaml").Spec.Ports; len(ports) != 1 || p.addr(ports[0].TargetPort) != p.http.Addr {
		t.Errorf("the Service has the ports %v, want %s alone", ports, p.http.Addr)
	}
}

// A crash of the runtime, such as a concurrent map write, leaves the termination log empty.
func TestACrashCanBeReadFromThePod(t *testing.T) {
	if policy := newPod(t).TerminationMessagePolicy; policy != corev1.TerminationMessageFallbackToLogsOnError {
		t.Errorf("terminationMessagePolicy is %q", policy)
	}
}

func TestTheImageSuitsThePod(t *testing.T) {
	p, dockerfile := newPod(t), read(t, "../../Dockerfile")
	goVersion := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindSubmatch(read(t, "../../go.mod"))[1]
	for why, line := range map[string]string{
		"go.mod asks for this Go":         fmt.Sprintf(`FROM golang:%s\b`, goVersion),
		"these are the default ports":     fmt.Sprintf(`EXPOSE %s %s$`, p.http.Addr[1:], p.admin.Addr[1:]),
		"the health check asks this port": fmt.Sprintf(`ENV .*ADMIN_ADDR=%s$`, p.admin.Addr),
		"runAsNonRoot needs a numeric ID": `USER [1-9]\d*\b`,
		"a shell would keep SIGTERM":      `ENTRYPOINT \["/orders"\]$`,
	} {
		if !regexp.MustCompile("(?m)^" + line).Match(dockerfile) {
			t.Errorf("the Dockerfile has no line %s: %s", line, why)
		}
	}
}
