// Package ldpreload reads and extends the list of libraries that glibc's loader gives
// every program, whatever its environment.
package ldpreload

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// File has the list.
const File = "/etc/ld.so.preload"

// Variable has a list for one program and its children.
const Variable = "LD_PRELOAD"

// maxSize bounds what is read of a File.
const maxSize = 64 << 10

// Split takes the Variable's value apart.
func Split(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return strings.ContainsRune(" \t\n:", r) })
}

// Parse takes a File apart, which can have comments.
func Parse(content string) (libraries []string) {
	for line := range strings.Lines(content) {
		list, _, _ := strings.Cut(line, "#")
		libraries = append(libraries, Split(list)...)
	}
	return libraries
}

// Add appends the libraries that it lacks to the File of a container that has not started.
//
// What is under root is the tenant's. No link there leads out of it, and no mount is
// entered, so a volume is never changed.
func Add(root string, libraries []string) error {
	dir, err := os.Open(root)
	if err != nil {
		return err
	}
	defer dir.Close()
	file, err := openList(int(dir.Fd()))
	if errors.Is(err, unix.EXDEV) {
		return fmt.Errorf("%s is on a volume; add %s there", File, strings.Join(libraries, " and "))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", File, err)
	}
	defer file.Close()
	content, err := io.ReadAll(file)
	if err != nil {
		return err
	}
	listed := Parse(string(content))
	missing := slices.DeleteFunc(slices.Clone(libraries), func(library string) bool { return slices.Contains(listed, library) })
	if len(missing) == 0 {
		return nil
	}
	addition := strings.Join(missing, "\n") + "\n"
	if len(content) > 0 && content[len(content)-1] != '\n' {
		addition = "\n" + addition
	}
	_, err = file.WriteString(addition)
	return err
}

func openList(root int) (*os.File, error) {
	const within = unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_XDEV
	fd, err := unix.Openat2(root, File, &unix.OpenHow{Flags: unix.O_PATH, Resolve: within})
	how := unix.OpenHow{Flags: unix.O_RDWR | unix.O_APPEND, Resolve: within}
	switch {
	case errors.Is(err, unix.ENOENT):
		how.Flags, how.Mode = how.Flags|unix.O_CREAT, 0o644
		defer unix.Umask(unix.Umask(0))
	case err != nil:
		return nil, err
	default:
		// Merely to open a device or a pipe could have effects.
		var found unix.Stat_t
		err = unix.Fstat(fd, &found)
		_ = unix.Close(fd)
		if err != nil || found.Mode&unix.S_IFMT != unix.S_IFREG || found.Size > maxSize {
			return nil, fmt.Errorf("it is not a plain file of at most %d bytes", maxSize)
		}
	}
	fd, err = unix.Openat2(root, File, &how)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), File), nil
}
