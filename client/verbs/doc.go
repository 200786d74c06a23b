// Package verbs is a libibverbs queue pair for package client: it takes the QP
// through INIT, RTR and RTS with the negotiated attributes, and has enough of a
// data path for messages.
//
// It needs cgo, the libibverbs headers, and the build tag "verbs".
package verbs
