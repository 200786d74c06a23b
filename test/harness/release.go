package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Release is a released commit, whose source is an archive in test/release/testdata.
type Release string

const archiveSuffix = ".tar.gz"

func releaseData(name string) string {
	return filepath.Join(Root(), "test", "release", "testdata", name)
}

func releases() (all []Release) {
	archives, _ := filepath.Glob(releaseData("*" + archiveSuffix))
	for _, path := range archives {
		all = append(all, Release(strings.TrimSuffix(filepath.Base(path), archiveSuffix)))
	}
	return all
}

// EachRelease runs a subtest for every release.
func EachRelease(t *testing.T, test func(*testing.T, Release)) {
	if len(releases()) == 0 {
		t.Fatal("test/release/testdata has no release")
	}
	for _, r := range releases() {
		t.Run(string(r), func(t *testing.T) { test(t, r) })
	}
}

// Binary is the release's rdma-cm-plugin.
func (r Release) Binary() string { return Bin("rdma-cm-plugin-" + string(r)) }

// Preload is the release's library.
func (r Release) Preload() string { return Bin("preload-" + string(r) + ".so") }

// Program is test/release/testdata/program, with the release's Go client in it.
func (r Release) Program() string { return Bin("program-" + string(r)) }

// Source unpacks the release, and returns its folder.
func (r Release) Source(t testing.TB) string {
	dir := TempDir(t)
	OK(t, r.run(dir, unpack))
	return dir
}

const unpack = `tar --no-same-owner -xzf "$ARCHIVE"`

func (r Release) run(dir, script string) error {
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "ARCHIVE="+releaseData(string(r)+archiveSuffix), "PROGRAM_SOURCE="+releaseData("program"),
		"BINARY="+r.Binary(), "PRELOAD="+r.Preload(), "PROGRAM="+r.Program())
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("release %s: %w\n%s", r, err, out)
	}
	return nil
}

// BuildReleases follows Build. It can need the network, for the modules that a release used.
func BuildReleases() error {
	for _, r := range releases() {
		dir, err := os.MkdirTemp("", "rdma-cm-release-")
		if err != nil {
			return err
		}
		err = r.run(dir, unpack+`
			cp -R "$PROGRAM_SOURCE" cmd/program
			preload/build.sh "$PRELOAD"
			export CGO_ENABLED=0
			go build -trimpath -buildvcs=false -tags `+BuildTags+` -o "$BINARY" ./cmd/rdma-cm-plugin
			go build -trimpath -buildvcs=false -o "$PROGRAM" ./cmd/program`)
		_ = os.RemoveAll(dir)
		if err != nil {
			return err
		}
	}
	return nil
}

// MainWithReleases is Main that builds the program and every release.
func MainWithReleases(m *testing.M) int {
	return sandboxed(m.Run, func(dir string) error {
		if err := Build(dir); err != nil {
			return err
		}
		return BuildReleases()
	})
}
