package journal

import "os"

// logFile is a log being appended to.
type logFile struct {
	*os.File
	size int64
}

func (f *logFile) append(b []byte) error {
	_, err := f.WriteAt(b, f.size)
	if err == nil {
		f.size += int64(len(b))
	}
	return err
}

func (f *logFile) close() { _ = f.Close() }
