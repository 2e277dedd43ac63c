package replay

import "testing"

func TestRequestWhoseClientDisconnectedStaysCharged(t *testing.T) {
	for status, expected := range map[int]int64{200: 0, statusClientClosed: 3} {
		report := runReplay(t, "limits: {logins: {rate: 2/h, count: {status: 401}}}", formatCommonLines(5, 0, "192.0.2.1", "POST /login", status))
		assertEqual(t, "refused", report.RefusedCount, expected)
	}
}
