package ldpreload

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const ours = "/opt/ours.so"

func newRoot(t *testing.T) string {
	root := t.TempDir()
	if err := os.Mkdir(root+"/etc", 0o755); err != nil {
		t.Fatal(err)
	}
	return root
}

// Whatever an image has listed stays, in its order, and a second run changes nothing.
func FuzzAdd(f *testing.F) {
	for _, content := range []string{"", "/a.so\n", "/a.so:/b.so /c.so", "/a.so\r\n", "# " + ours, ours + "\n/a.so\n"} {
		f.Add(content)
	}
	f.Fuzz(func(t *testing.T, content string) {
		root := newRoot(t)
		content = content[:min(len(content), maxSize/2)]
		if err := errors.Join(os.WriteFile(root+File, []byte(content), 0o600), Add(root, []string{ours}), Add(root, []string{ours})); err != nil {
			t.Fatal(err)
		}
		want := Parse(content)
		if !slices.Contains(want, ours) {
			want = append(want, ours)
		}
		got, _ := os.ReadFile(root + File)
		if !strings.HasPrefix(string(got), content) || !slices.Equal(Parse(string(got)), want) {
			t.Fatalf("%q has become %q", content, got)
		}
	})
}

func TestParse(t *testing.T) {
	if got := Parse("a:b c\t# d\n\ne"); !slices.Equal(got, []string{"a", "b", "c", "e"}) {
		t.Error(got)
	}
}

func TestNewFileIsReadableByAll(t *testing.T) {
	root := newRoot(t)
	defer unix.Umask(unix.Umask(0o077))
	if err := Add(root, []string{ours}); err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat(root + File); err != nil || info.Mode() != 0o644 {
		t.Error(info, err)
	}
}

func TestImageCannotRedirectTheWrite(t *testing.T) {
	outside := t.TempDir() + "/file"
	for name, prepare := range map[string]func(path string) error{
		"a link":       func(path string) error { return os.Symlink(outside, path) },
		"a link up":    func(path string) error { return os.Symlink(strings.Repeat("../", 20)+outside, path) },
		"a pipe":       func(path string) error { return unix.Mkfifo(path, 0o600) },
		"a folder":     func(path string) error { return os.Mkdir(path, 0o700) },
		"a large file": func(path string) error { return os.WriteFile(path, make([]byte, maxSize+1), 0o600) },
	} {
		root := newRoot(t)
		if err := prepare(root + File); err != nil {
			t.Fatal(err)
		}
		if err := Add(root, []string{ours}); err == nil || !strings.Contains(err.Error(), File) {
			t.Errorf("with %s, the error is %v", name, err)
		}
		if _, err := os.Stat(outside); err == nil {
			t.Fatalf("%s has led out of the container", name)
		}
	}
}
