// Package release holds today's code to the two promises of docs/releases.md, against each
// release in testdata. Nothing here lists what a release had: the same question is put to
// the release and to today's code, and today's answer must have all of the release's.
package release

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(MainWithReleases(m)) }

// facts are statements about one version, such as "agent takes --window".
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

func decode(t *testing.T, text string) (value any) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return value
}

// addShape adds the path and type of each field of some JSON.
func (f facts) addShape(t *testing.T, name, text string) {
	t.Helper()
	eachLeaf("", decode(t, text), func(path string, leaf any) { f.add("%s has %s, a %T", name, path, leaf) })
}

func TestArchivesAreTheirCommits(t *testing.T) {
	EachRelease(t, func(t *testing.T, r Release) {
		archive, commit := r.Source(t), TempDir(t)
		git := exec.Command("git", "-c", "safe.directory=*", "-C", Root(), "archive", "-o", commit+"/.tar", string(r))
		if out, err := git.CombinedOutput(); err != nil {
			Skip(t, "there is no git history with %s to compare its archive to: %v: %s", r, err, out)
		}
		OK(t, exec.Command("tar", "--no-same-owner", "-C", commit, "-xf", commit+"/.tar").Run())
		OK(t, fs.WalkDir(os.DirFS(archive), ".", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() && read(t, archive, path) != read(t, commit, path) {
				t.Errorf("%s differs from the commit's", path)
			}
			return err
		}))
	})
}

func read(t *testing.T, dir, path string) string {
	return string(Must(os.ReadFile(filepath.Join(dir, path)))(t))
}
