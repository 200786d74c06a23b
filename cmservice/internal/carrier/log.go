package carrier

import (
	"go.uber.org/zap"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cep"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
)

// LogMessage writes one debug line about a message.
func LogMessage(log *zap.Logger, what string, msg *mad.MAD, peer mad.GID, decision zap.Field) {
	sender, receiver := msg.IDs()
	log.Debug(what, zap.Stringer("message", msg.Attr()), zap.String("wireMode", nodeapi.WireModeOf(msg.Version())),
		zap.Stringer("peer", peer), zap.String("senderID", nodeapi.ConnID(sender)),
		zap.String("receiverID", nodeapi.ConnID(receiver)), decision)
}

func (c *Carrier) logWay(d *cep.Datagram, decision string) {
	if c.cfg.Debug != nil {
		LogMessage(c.cfg.Debug, "routing", &d.MAD, d.Path.RemoteGID, zap.String("decision", decision))
	}
}
