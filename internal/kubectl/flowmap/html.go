package flowmap

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"html/template"
	"io"
)

// maxRows bounds the page's table.
const maxRows = 2000

var (
	//go:embed page.html
	pageSource string
	//go:embed page.js
	script string

	pageTemplate = template.Must(template.New("page").Parse(pageSource))
)

// page is what page.html is given.
type page struct {
	Scope, Summary, Time string
	Notes                []string
	States               []state
	Ring                 *ring
	Matrices             []matrix
	Rows                 []*edge
	OmittedRows          int
	// Script is the only one that the page's security policy lets run.
	Script     template.JS
	ScriptHash string
}

// WriteHTML writes one page that loads nothing else.
func (m *Map) WriteHTML(to io.Writer) error {
	matrices, err := m.matrices()
	if err != nil {
		return err
	}
	hash := sha256.Sum256([]byte(script))
	p := page{Scope: m.scope, Summary: m.Summary(), Time: m.time.Format("2006-01-02 15:04 MST"), Notes: m.notes,
		States: []state{allowed, wouldDeny, denied, failed}, Ring: m.layOut(), Matrices: matrices,
		Rows: m.edges[:min(len(m.edges), maxRows)], OmittedRows: max(len(m.edges)-maxRows, 0),
		Script: template.JS(script), ScriptHash: base64.StdEncoding.EncodeToString(hash[:])}
	return pageTemplate.Execute(to, p)
}
