package doctest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const root = "../../.."

// known is what a snippet may use without importing it.
var known = strings.Fields(`
	bytes context crypto/tls database/sql encoding/json errors expvar fmt io log net net/http os strings testing time
	github.com/coder/websocket github.com/go-chi/chi/v5 github.com/go-chi/chi/v5/middleware
	github.com/jackc/pgx/v5 github.com/jackc/pgx/v5/pgconn github.com/jackc/pgx/v5/pgxpool
	github.com/nats-io/nats.go github.com/nats-io/nats.go/jetstream
	go.opentelemetry.io/otel/metric go.uber.org/fx go.uber.org/fx/fxevent go.uber.org/fx/fxtest go.uber.org/zap
	github.com/fxgrace/fxgrace/fxdrain github.com/fxgrace/fxgrace/fxdrain/draintest
	github.com/fxgrace/fxgrace/fxfatal github.com/fxgrace/fxgrace/fxhealth github.com/fxgrace/fxgrace/fxhealth/sqlcheck github.com/fxgrace/fxgrace/fxhttp
	github.com/fxgrace/fxgrace/fxops github.com/fxgrace/fxgrace/fxqueue github.com/fxgrace/fxgrace/fxqueue/queuetest`)

// pages returns each page's text by its path.
func pages(t *testing.T) map[string]string {
	t.Helper()
	paths, _ := filepath.Glob(root + "/docs/*.md")
	texts := map[string]string{}
	for _, p := range append(paths, root+"/README.md", root+"/CHANGELOG.md", root+"/example/README.md") {
		text, err := os.ReadFile(p)
		if err != nil {
			t.Fatal(err)
		}
		texts[p] = string(text)
	}
	return texts
}

// The Go blocks of a page make one file, unless a block is a whole file itself.
func TestSnippetsCompile(t *testing.T) {
	block := regexp.MustCompile("(?ms)^```go\n(.*?)^```")
	var files []string
	for page, text := range pages(t) {
		var joined strings.Builder
		for _, at := range block.FindAllStringSubmatchIndex(text, -1) {
			abs, _ := filepath.Abs(page)
			code := fmt.Sprintf("//line %s:%d\n%s", abs, 1+strings.Count(text[:at[2]], "\n"), text[at[2]:at[3]])
			if strings.HasPrefix(text[at[2]:], "package ") {
				files = append(files, code)
			} else {
				joined.WriteString(code)
			}
		}
		if joined.Len() > 0 {
			files = append(files, withImports(t, joined.String()))
		}
	}
	if len(files) == 0 {
		t.Fatal("no snippets were found")
	}

	// An overlay puts the files into this module without writing to the checkout.
	tmp, replace := t.TempDir(), map[string]string{}
	args := []string{"build", "-overlay", filepath.Join(tmp, "overlay.json")}
	write := func(name string, data []byte) string {
		name = filepath.Join(tmp, name)
		if err := os.WriteFile(name, data, 0o600); err != nil {
			t.Fatal(err)
		}
		return name
	}
	for i, code := range files {
		pkg := fmt.Sprint("./snippet", i)
		virtual, _ := filepath.Abs(pkg + "/snippet.go")
		replace[virtual], args = write(fmt.Sprint(i, ".go"), []byte(code)), append(args, pkg)
	}
	overlay, _ := json.Marshal(struct{ Replace map[string]string }{replace})
	write("overlay.json", overlay)
	if out, err := exec.CommandContext(t.Context(), "go", args...).CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func withImports(t *testing.T, code string) string {
	file, err := parser.ParseFile(token.NewFileSet(), "", "package snippet\n"+code, 0)
	if err != nil {
		t.Fatal(err)
	}
	used := map[string]bool{}
	ast.Inspect(file, func(n ast.Node) bool {
		if sel, ok := n.(*ast.SelectorExpr); ok {
			if id, ok := sel.X.(*ast.Ident); ok && id.Obj == nil {
				used[id.Name] = true
			}
		}
		return true
	})
	var head strings.Builder
	for _, pkg := range known {
		if used[path.Base(strings.TrimSuffix(strings.TrimSuffix(pkg, "/v5"), ".go"))] {
			fmt.Fprintf(&head, "import %q\n", pkg)
		}
	}
	return "package snippet\n" + head.String() + code
}

func TestLinksLeadSomewhere(t *testing.T) {
	link := regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	texts := pages(t)
	for page, text := range texts {
		for _, m := range link.FindAllStringSubmatch(text, -1) {
			target := filepath.Join(filepath.Dir(page), cmp.Or(m[1], filepath.Base(page)))
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if m[2] != "" && !slices.Contains(anchors(texts[target]), m[2]) {
				t.Errorf("%s: %s has no heading for #%s", page, target, m[2])
			}
		}
		if name, inDocs := strings.CutPrefix(page, root+"/docs/"); inDocs && !strings.Contains(texts[root+"/README.md"], "(docs/"+name+")") {
			t.Errorf("the README does not list %s", name)
		}
	}
}

// anchors names a page's headings as GitHub does.
func anchors(text string) (names []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(text, -1) {
		names = append(names, strings.ReplaceAll(strings.ToLower(punctuation.ReplaceAllString(heading[1], "")), " ", "-"))
	}
	return names
}

func TestEachGuaranteeAndAssumptionNamesATestThatExists(t *testing.T) {
	var sources strings.Builder
	err := filepath.WalkDir(root, func(name string, _ fs.DirEntry, err error) error {
		if err == nil && strings.HasSuffix(name, "_test.go") {
			var source []byte
			source, err = os.ReadFile(name)
			sources.Write(source)
		}
		return err
	})
	texts := pages(t)
	names := regexp.MustCompile("`(Test\\w+)`").FindAllStringSubmatch(texts[root+"/docs/guarantees.md"]+texts[root+"/docs/contributing.md"], -1)
	if err != nil || len(names) == 0 {
		t.Fatalf("found %d names: %v", len(names), err)
	}
	for _, name := range names {
		if !strings.Contains(sources.String(), "func "+name[1]+"(") {
			t.Errorf("there is no %s", name[1])
		}
	}
}
