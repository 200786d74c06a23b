package journal

import (
	"os"
	"runtime/debug"

	"golang.org/x/sys/unix"
)

const (
	// A batch up to this size is copied into a mapping, which spares a pod's
	// turn its costliest system call. A larger one is cheaper to write.
	smallBatch = 4 << 10
	// windowSize is how much is mapped; a multiple of every page size.
	windowSize = 256 << 10
)

// logFile is a log being appended to. Past size the file may hold zeros.
type logFile struct {
	*os.File
	size int64
	// window maps the file from windowAt on.
	window   []byte
	windowAt int64
}

func (f *logFile) append(b []byte) error {
	if len(b) <= smallBatch && f.copyIn(b) {
		f.size += int64(len(b))
		return nil
	}
	return f.write(b)
}

func (f *logFile) write(b []byte) error {
	_, err := f.WriteAt(b, f.size)
	if err == nil {
		f.size += int64(len(b))
	}
	return err
}

// copyIn leaves every failure to a write, whose error says what is wrong.
func (f *logFile) copyIn(b []byte) (ok bool) {
	at := f.size % windowSize
	if at+int64(len(b)) > windowSize || (f.window == nil || f.windowAt != f.size-at) && !f.mapWindow(f.size-at) {
		return false
	}
	// A full disk shows as a fault.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { _ = recover() }()
	// The length goes last, in one store. So a kill leaves none, and a batch that has one is whole or damaged.
	copy(f.window[at+4:], b[4:])
	le.PutUint32(f.window[at:], le.Uint32(b))
	return true
}

func (f *logFile) mapWindow(at int64) bool {
	f.unmap()
	if f.Truncate(at+windowSize) == nil {
		f.window, _ = unix.Mmap(int(f.Fd()), at, windowSize, unix.PROT_WRITE, unix.MAP_SHARED)
		f.windowAt = at
	}
	return f.window != nil
}

func (f *logFile) unmap() {
	if f.window != nil {
		_ = unix.Munmap(f.window)
		f.window = nil
	}
}

func (f *logFile) close() {
	f.unmap()
	_ = f.Close()
}
