package cni

import (
	"context"
	"errors"
	"testing"
)

func TestUndoOutlastsTheADDsTime(t *testing.T) {
	expired, cancel := context.WithCancel(t.Context())
	cancel()
	cause := errors.New("too slow")
	if err := undoAfter(expired, cause, context.Context.Err); err.Error() != cause.Error() {
		t.Error(err)
	}
}
