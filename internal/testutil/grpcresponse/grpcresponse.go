// Package grpcresponse writes a gRPC status in each encoding that an HTTP response supports.
package grpcresponse

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"strconv"
)

// message is a frame whose payload is an encoded trailer frame, which a parser must ignore.
var message = append(encodeFrame(0, encodeFrame(0x80, []byte("grpc-status: 5\r\n"))), encodeFrame(0, nil)...)

// Writers maps the name of each encoding to a function that writes a response whose gRPC status is code.
var Writers = map[string]func(w http.ResponseWriter, code string){
	"trailers-only": func(w http.ResponseWriter, code string) {
		w.Header().Set("Content-Type", "application/grpc")
		w.Header().Set("Grpc-Status", code)
	},
	"declared trailer": func(w http.ResponseWriter, code string) {
		w.Header().Set("Trailer", "Grpc-Status")
		writeBytewise(w, "application/grpc+proto", message)
		w.Header().Set("Grpc-Status", code)
	},
	"undeclared trailer": func(w http.ResponseWriter, code string) {
		writeBytewise(w, "application/grpc", message)
		w.Header().Set(http.TrailerPrefix+"grpc-status", code)
	},
	"web": func(w http.ResponseWriter, code string) {
		writeBytewise(w, "application/grpc-web+proto", message, encodeFrame(0x80, formatTrailers(code)))
	},
	"web with Content-Length": func(w http.ResponseWriter, code string) {
		frame := encodeFrame(0x80, formatTrailers(code))
		w.Header().Set("Content-Length", strconv.Itoa(len(frame)))
		writeBytewise(w, "application/grpc-web", frame)
	},
	"web with Content-Encoding": func(w http.ResponseWriter, code string) {
		w.Header().Set("Content-Encoding", "gzip")
		writeBytewise(w, "application/grpc-web", compressBytes(encodeFrame(0x80, formatTrailers(code))))
	},
	"web with a compressed frame": func(w http.ResponseWriter, code string) {
		w.Header().Set("Grpc-Encoding", "gzip")
		writeBytewise(w, "application/grpc-web", message, encodeFrame(0x81, compressBytes(formatTrailers(code))))
	},
	"web-text": func(w http.ResponseWriter, code string) {
		encode := base64.StdEncoding.AppendEncode // each part has its own base64 padding
		writeBytewise(w, "application/grpc-web-text+proto", encode(nil, message), encode(nil, encodeFrame(0x80, formatTrailers(code))))
	},
}

func formatTrailers(code string) []byte {
	return []byte("grpc-message: grpc-status:5\r\ngrpc-status: " + code + "\r\n")
}

func encodeFrame(flags byte, payload []byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload))), payload...)
}

func compressBytes(p []byte) []byte {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, _ = w.Write(p)
	_ = w.Close()
	return compressed.Bytes()
}

func writeBytewise(w http.ResponseWriter, contentType string, parts ...[]byte) {
	w.Header().Set("Content-Type", contentType)
	_ = http.NewResponseController(w).Flush()
	for _, b := range bytes.Join(parts, nil) {
		_, _ = w.Write([]byte{b})
	}
}
