package view

import (
	"fmt"
	"io"
	"runtime"
)

// Version prints which build a program is.
func Version(out io.Writer, program, version string) {
	fmt.Fprintf(out, "%s %s, built with %s for %s/%s\n", program, version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
