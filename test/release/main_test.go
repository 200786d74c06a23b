// Package release holds today's code to the two promises of docs/releases.md: it opens the
// state that each release has stored, and takes over from the last release while programs run.
package release

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// keepEnv names a release whose state is to be put in testdata. make keep-release sets it.
const keepEnv = "RDMA_CM_KEEP_RELEASE"

func TestMain(m *testing.M) {
	builds := []func() error{LastRelease.Build, FirstRelease.BuildLibrary}
	if commit := os.Getenv(keepEnv); commit != "" {
		builds = append(builds, Release(commit).Build)
	}
	os.Exit(MainWith(m, builds...))
}

// facts are statements about one version, such as "/v1/pods has [].pod = a".
type facts map[string]bool

func (f facts) add(format string, args ...any) { f[fmt.Sprintf(format, args...)] = true }

// kept requires that today has every fact of the release. The release must
// have the samples, so that a search which has stopped finding anything fails too.
func kept(t *testing.T, released, today facts, samples ...string) {
	t.Helper()
	sorted := slices.Sorted(maps.Keys(released))
	for _, sample := range samples {
		if !released[sample] {
			t.Fatalf("the test did not find %q in the release, only:\n%s", sample, strings.Join(sorted, "\n"))
		}
	}
	for _, fact := range sorted {
		if !today[fact] {
			t.Errorf("this held in the release, and no longer does: %s", fact)
		}
	}
	t.Logf("%d facts of the release, %d of today", len(released), len(today))
}

// eachLeaf visits the strings, numbers and booleans of decoded JSON. An array's elements share one path.
func eachLeaf(path string, value any, visit func(path string, leaf any)) {
	switch value := value.(type) {
	case nil:
	case map[string]any:
		for key, field := range value {
			eachLeaf(path+"."+key, field, visit)
		}
	case []any:
		for _, element := range value {
			eachLeaf(path+"[]", element, visit)
		}
	default:
		visit(path, value)
	}
}

func read(t *testing.T, dir, path string) string {
	return string(Must(os.ReadFile(filepath.Join(dir, path)))(t))
}
