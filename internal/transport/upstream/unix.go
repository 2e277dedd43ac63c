package upstream

import (
	"encoding/hex"
	"strings"
)

// net/http identifies a server only by a host and port, so the Addr of a Unix socket is
// its path in hexadecimal, in a domain that RFC 2606 reserves.
const unixAddrSuffix = ".unix.invalid:80"

func encodeUnixAddr(path string) string { return hex.EncodeToString([]byte(path)) + unixAddrSuffix }

func decodeUnixAddr(addr string) (path string, ok bool) {
	encodedPath, ok := strings.CutSuffix(addr, unixAddrSuffix)
	if !ok {
		return "", false
	}
	decodedPath, err := hex.DecodeString(encodedPath)
	return string(decodedPath), err == nil
}
