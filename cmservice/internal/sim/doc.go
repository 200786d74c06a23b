// Package sim has only tests: a seeded simulation of whole agents. The cores, their
// sessions, the order in which their work is done, the journal's records, the budget, the tunnels and
// the sharing of ports are the real ones. The sockets, the wire, the links, the clock, the kernel's CM
// with its driver, and the programs are models.
// docs/testing.md lists the checks.
package sim
