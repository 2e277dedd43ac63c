package http1

import "testing"

func TestCheckFraming(t *testing.T) {
	type result struct{ hasTransferEncoding, ok bool }
	for rawHeader, expected := range map[string]result{
		"":                                  {false, true},
		"Content-Length: 1\r\n\r\n":         {false, true},
		"transfer-encoding:chunked\r\n\r\n": {true, true},
		"Content-Lengths: 1\r\nTransfer-Encoding: chunked\r\n\r\n":   {true, true},
		"X: Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n": {false, true},
		"CONTENT-LENGTH: 1\r\nTransfer-Encoding: chunked\r\n\r\n":    {true, false},
		"Transfer-Encoding: chunked\r\nContent-Length: 1\r\n\r\n":    {true, false},
		"Transfer-Encoding: identity\r\n\r\n":                        {true, false},
		"X: y\nZ: y\r\n\r\n":                                         {false, false},
		"X: y\r\n\n":                                                 {false, false},
		"X: y\r\n z\r\n\r\n":                                         {false, false},
		"X: y\r\n\tz\r\n\r\n":                                        {false, false},
		"X: y":                                                       {false, false},
	} {
		if hasTransferEncoding, ok := CheckFraming([]byte(rawHeader)); (result{hasTransferEncoding, ok}) != expected {
			t.Errorf("CheckFraming(%q) = %t, %t; expected %+v", rawHeader, hasTransferEncoding, ok, expected)
		}
	}
}
