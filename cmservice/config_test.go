package cmservice

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var rewriteDocs = flag.Bool("rewrite", false, "rewrite the settings table in docs/operations.md")

// The docs' table and the chart's schema must both follow the flags.
func TestSettingsAreDocumented(t *testing.T) {
	const page, begin, end = "../docs/operations.md", "<!-- settings -->\n", "<!-- end -->"
	schema := string(harness.Must(os.ReadFile("../deploy/helm/values.schema.json"))(t))
	var table string
	groups := NewConfig().Groups()
	for _, group := range groups[:len(groups)-1] {
		table += "\n### " + group.Title + "\n\n| setting | default | meaning and range |\n|---|---|---|\n"
		group.Flags.VisitAll(func(f *pflag.Flag) {
			table += fmt.Sprintf("| `%s` | %s | %s |\n", f.Name, f.DefValue, f.Usage)
			// The chart has values of its own for these.
			if slices.Contains([]string{"policy", "http", "metrics-token-file"}, f.Name) {
				return
			}
			if r, ok := f.Value.(ranged[int]); ok {
				harness.Contains(t, schema, fmt.Sprintf(`%q: {"type": "integer", "minimum": %d, "maximum": %d}`, f.Name, r.min, r.max))
			}
			harness.Contains(t, schema, strconv.Quote(f.Name))
		})
	}
	have := string(harness.Must(os.ReadFile(page))(t))
	want := have[:strings.Index(have, begin)] + begin + table + have[strings.Index(have, end):] //nolint:gocritic // a missing marker should panic
	if *rewriteDocs {
		harness.OK(t, os.WriteFile(page, []byte(want), 0o644))
	} else if have != want {
		t.Errorf("%s is stale: run go test ./cmservice -rewrite", page)
	}
}

func TestFlagWinsOverFile(t *testing.T) {
	file, c := filepath.Join(t.TempDir(), "settings"), NewConfig()
	harness.OK(t, os.WriteFile(file, []byte("window: 8\npod-rate: 2e+06\nreuse-qp: yes\npeer-timeout: 1m\nretry-floor: 0\naudit-log:\n"), 0o600))
	harness.OK(t, errors.Join(c.Flags().Parse([]string{"--window", "9"}), c.LoadFile(file), c.Validate()))
	harness.Equal(t, "the settings", fmt.Sprint(c.cm.Window, c.podRate, c.cm.ReuseQP, c.peerTimeout, c.cm.RetryFloor), "9 2000000 true 1m0s 0s")
	harness.Equal(t, "the setting that was left blank", c.auditLog, "")
}

func FuzzSettings(f *testing.F) {
	f.Add([]byte("window: 8\npeer-timeout: 1m\n"))
	f.Fuzz(func(t *testing.T, content []byte) {
		file, c := filepath.Join(t.TempDir(), "settings"), NewConfig()
		harness.OK(t, os.WriteFile(file, content, 0o600))
		if c.LoadFile(file) == nil && c.Validate() == nil && (c.cm.REQRetries > 15 || c.podRate < 10) {
			t.Errorf("%q got a value out of range", content)
		}
	})
}
