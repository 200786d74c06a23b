package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// Release is a released commit. Its source comes from the git history.
type Release string

// FirstRelease is 0.1.0, whose preload library the agent refuses. LastRelease is the one that a rolling upgrade starts from.
const (
	FirstRelease Release = "97261c0"
	LastRelease  Release = "e3f44b9"
)

// Binary is the release's rdma-cm-plugin.
func (r Release) Binary() string { return Bin("rdma-cm-plugin-" + string(r)) }

// Preload is the release's library.
func (r Release) Preload() string { return Bin("preload-" + string(r) + ".so") }

// Program is test/release/testdata/program, with the release's Go client in it.
func (r Release) Program() string { return Bin("program-" + string(r)) }

// Need skips the test unless the release has been built.
func (r Release) Need(t testing.TB) Release {
	t.Helper()
	if _, err := os.Stat(r.Preload()); err != nil {
		r.skip(t)
	}
	return r
}

func (r Release) skip(t testing.TB) {
	t.Helper()
	Skip(t, "there is no git history with the release %s; use a full clone", r)
}

// Source unpacks the release, and returns its folder.
func (r Release) Source(t testing.TB) string {
	if !r.isInHistory() {
		r.skip(t)
	}
	dir := TempDir(t)
	OK(t, r.run(dir, ""))
	return dir
}

// Build follows the package's Build. It can need the network, for the modules that the release used.
func (r Release) Build() error {
	return r.build(`
		cp -R "$CHECKOUT/test/release/testdata/program" cmd/program
		export CGO_ENABLED=0
		go build -trimpath -buildvcs=false -tags ` + BuildTags + ` -o "$BINARY" ./cmd/rdma-cm-plugin
		go build -trimpath -buildvcs=false -o "$PROGRAM" ./cmd/program`)
}

// BuildLibrary is Build for the preload library alone.
func (r Release) BuildLibrary() error { return r.build("") }

// build leaves a missing history for Need to report.
func (r Release) build(more string) error {
	if !r.isInHistory() {
		return nil
	}
	dir, err := os.MkdirTemp("", "rdma-cm-release-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	return r.run(dir, `preload/build.sh "$PRELOAD"`+more)
}

func (r Release) isInHistory() bool {
	return exec.Command("git", "-c", "safe.directory=*", "-C", Root(), "cat-file", "-e", string(r)+"^{commit}").Run() == nil
}

// run unpacks the release in dir, and runs a script there.
func (r Release) run(dir, script string) error {
	const unpack = `git -c 'safe.directory=*' -C "$CHECKOUT" archive "$COMMIT" | tar --no-same-owner -x` + "\n"
	cmd := exec.Command("sh", "-ec", unpack+script)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "CHECKOUT="+filepath.Clean(Root()), "COMMIT="+string(r),
		"BINARY="+r.Binary(), "PRELOAD="+r.Preload(), "PROGRAM="+r.Program())
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("release %s: %w\n%s", r, err, out)
	}
	return nil
}

// MainWith is Main that builds the program, and then some releases.
func MainWith(m *testing.M, builds ...func() error) int {
	return sandboxed(m.Run, func(dir string) error {
		err := Build(dir)
		for _, build := range builds {
			if err == nil {
				err = build()
			}
		}
		return err
	})
}
