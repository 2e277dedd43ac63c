package httpadapter

import (
	"cmp"
	"encoding/binary"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/frontend/grpcstatus"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A protocol determines the format of an error. An RPC client that receives a plain HTTP
// error derives a code from the status, and 429 becomes UNAVAILABLE.
type protocol uint8

const (
	protocolHTTP protocol = iota
	protocolGRPC
	protocolGRPCWeb
	protocolConnectUnary
	protocolConnectStream
)

// flagEndStream marks the last frame of a Connect stream, which has the call's error.
const flagEndStream = 0x02

// IsGRPC reports whether r is a gRPC call. It returns false for gRPC-Web, which is plain HTTP.
func (r LocalRequest) IsGRPC() bool {
	return r.IsHTTP2 && r.Header != nil && hasMediaType(r.Header.Get("Content-Type"), "application/grpc")
}

// hasMediaType reports whether contentType is mediaType, with any suffix or parameters.
func hasMediaType(contentType, mediaType string) bool {
	n := len(mediaType)
	return len(contentType) >= n && strings.EqualFold(contentType[:n], mediaType) &&
		(len(contentType) == n || contentType[n] == '+' || contentType[n] == ';')
}

func (r LocalRequest) detectProtocol() protocol {
	if r.IsGRPC() {
		return protocolGRPC
	}
	switch r.Method {
	case http.MethodGet:
		for parameter := range strings.SplitSeq(r.Query, "&") {
			if parameter == "connect=v1" {
				return protocolConnectUnary
			}
		}
	case http.MethodPost:
		switch contentType := r.Header.Get("Content-Type"); {
		case hasMediaType(contentType, "application/grpc-web"), hasMediaType(contentType, "application/grpc-web-text"):
			return protocolGRPCWeb
		case hasMediaType(contentType, "application/connect"):
			return protocolConnectStream
		case hasMediaType(contentType, "application/proto"), r.Header.Get("Connect-Protocol-Version") != "":
			return protocolConnectUnary
		}
	}
	return protocolHTTP
}

func (r LocalResponse) formatRPCError(protocol protocol, req LocalRequest, header httpheader.Header) (status int, body []byte) {
	var refusedBy, reason string
	if r.isAdmissionResponse() {
		refusedBy, reason = r.Admission.RefusedBy, r.Admission.Reason
	}
	code, message := grpcstatus.FromHTTP(r.Status, refusedBy, cmp.Or(reason, http.StatusText(r.Status)))
	if protocol == protocolConnectUnary {
		header.Set("Content-Type", "application/json")
		return grpcstatus.ToHTTP(code), appendConnectError(nil, code, message)
	}
	header.Set("Content-Type", req.Header.Get("Content-Type"))
	if protocol == protocolConnectStream {
		body = append(make([]byte, framePrefixSize), `{"error":`...)
		body = append(appendConnectError(body, code, message), '}')
		body[0] = flagEndStream
		binary.BigEndian.PutUint32(body[1:], uint32(len(body)-framePrefixSize))
		return http.StatusOK, body
	}
	// This is a "trailers-only" response, which is the same in gRPC and both forms of gRPC-Web.
	header.Set(grpcStatusField, strconv.Itoa(int(code)))
	header.Set("Grpc-Message", url.PathEscape(message))
	return http.StatusOK, nil
}

func appendConnectError(dst []byte, code grpcstatus.Code, message string) []byte {
	dst = render.AppendJSON(append(dst, `{"code":`...), code.ConnectName())
	return append(render.AppendJSON(append(dst, `,"message":`...), message), '}')
}
