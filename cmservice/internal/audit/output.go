package audit

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"gopkg.in/natefinch/lumberjack.v2"
)

// The file is renamed when it has fileMiB, and oldFiles of those are kept.
const fileMiB, oldFiles = 100, 4

// stream is an output that cannot take back half a line, and so ends it.
type stream struct {
	to io.Writer
	// midLine means that the last write stopped within a line.
	midLine bool
}

func (s *stream) Write(lines []byte) (int, error) {
	if s.midLine {
		if _, err := io.WriteString(s.to, "\n"); err != nil {
			return 0, err
		}
	}
	n, err := s.to.Write(lines)
	s.midLine = n > 0 && lines[n-1] != '\n'
	return n, err
}

// file is opened for each write, so that it may be deleted, renamed or emptied meanwhile.
type file struct {
	rotating lumberjack.Logger
	// mayBeTorn means that the file may end in half a line.
	mayBeTorn bool
}

func openFile(path string) (*file, error) {
	// The library would take any other kind of file for one that it cannot append to, and rename it.
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file; name one, or write - for standard output", path)
	}
	f := &file{rotating: lumberjack.Logger{Filename: path, MaxSize: fileMiB, MaxBackups: oldFiles}, mayBeTorn: true}
	if _, err := f.Write(nil); err != nil {
		return nil, fmt.Errorf("%w; name a file in a folder that the agent can write", err)
	}
	return f, nil
}

func (f *file) Write(lines []byte) (int, error) {
	if f.mayBeTorn {
		if err := cutHalfLine(f.rotating.Filename); err != nil {
			return 0, err
		}
	}
	n, err := f.rotating.Write(lines)
	err = errors.Join(err, f.rotating.Close())
	// A reader must not meet half a line either, while the disk stays full.
	f.mayBeTorn = err != nil && cutHalfLine(f.rotating.Filename) != nil
	return n, err
}

// cutHalfLine removes what a full disk or a kill has left after the last newline.
func cutHalfLine(path string) error {
	const longestLine = 64 << 10
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	end := make([]byte, min(size, longestLine))
	if _, err := f.ReadAt(end, size-int64(len(end))); err != nil {
		return err
	}
	half := end[bytes.LastIndexByte(end, '\n')+1:]
	const lineStart = `{"version":`
	switch {
	case len(half) == 0:
		return nil
	case bytes.HasPrefix(half, []byte(lineStart)), bytes.HasPrefix([]byte(lineStart), half):
		return f.Truncate(size - int64(len(half)))
	}
	// Somebody else wrote that, so it stays.
	_, err = f.WriteString("\n")
	return err
}
