package gateway

import (
	"context"
	"io"
	"log/slog"
	"time"
)

func newAccessLog(w io.Writer) *slog.Logger {
	return slog.New(slog.NewJSONHandler(w, &slog.HandlerOptions{
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.LevelKey || a.Key == slog.MessageKey {
				return slog.Attr{}
			}
			return a
		},
	}))
}

// logAccess writes the access log record, and must be called before the admission is
// finished. It omits the query and header values, which may contain secrets.
func (x *exchange) logAccess() {
	if x.gateway.accessLog == nil {
		return
	}
	client, refusedBy := x.peer, ""
	if x.admission != nil {
		client, refusedBy = x.admission.Client, x.admission.RefusedBy
	}
	// The timestamp is the arrival time, so that the log can be replayed against a policy.
	record := slog.NewRecord(x.startTime, slog.LevelInfo, "", 0)
	record.AddAttrs(
		slog.Any("ip", client),
		slog.String("method", x.method),
		slog.String("host", x.host),
		slog.String("path", x.path),
		slog.String("protocol", x.protocol),
		slog.Int("status", x.status),
		slog.Int64("bytes", x.bytesSent),
		slog.Float64("duration_ms", float64(time.Since(x.startTime).Microseconds())/1000),
	)
	if refusedBy != "" {
		record.AddAttrs(slog.String("refused_by", refusedBy))
	}
	if x.target != nil {
		record.AddAttrs(slog.String("upstream", x.target.Name))
	}
	if err := x.gateway.accessLog.Handler().Handle(context.Background(), record); err != nil {
		x.gateway.log.Warn("cannot write the access log", "error", err)
	}
}
