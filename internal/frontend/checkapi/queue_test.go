package checkapi

import (
	"sync"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

const addressCheck = `{"request": {"ip": "192.0.2.1"}}`

func TestCheckWaitsForSettlement(t *testing.T) {
	for _, concurrent := range []string{"1", "{adaptive: {max: 1}}"} {
		n := startNode(t, "limits: {api: {concurrent: "+concurrent+", queue: {timeout: 1m}}}", new(fakeClock).newStore())
		reservation := n.assertFields("/v1/check", addressCheck, "allowed", "true", "renew_within_sec", "5").getField("reservation")
		n.assertFields("/v1/check", `{"request": {"ip": "192.0.2.1"}, "dry_run": true}`, "allowed", "false", "reservation", "")
		var group sync.WaitGroup
		group.Go(func() { n.assertFields("/v1/check", addressCheck, "allowed", "true") })
		testutil.WaitUntil(t, "the check to wait", func() bool { return n.opts.Engine.Stats().WaiterCount == 1 })
		n.assertFields("/v1/settle", `{"reservation": "`+reservation+`", "status": 200}`, "settled", "true")
		group.Wait()
	}
}

func TestBatchIsShedByQueue(t *testing.T) {
	for limit, status := range map[string]string{"concurrent: 1": "429", "concurrent: {adaptive: {max: 1}}": "503", "rate: 1/h": "429"} {
		n := startNode(t, "limits: {api: {"+limit+", queue: {timeout: 10ms}}}", new(fakeClock).newStore())
		n.assertFields("/v1/check", "["+addressCheck+","+addressCheck+","+addressCheck+"]",
			"*.allowed", "[true,false,false]", "2.status", status, "2.refused_by", "api")
	}
}

func TestCheckWaitsForQueuedTokens(t *testing.T) {
	n := startNode(t, "limits: {api: {rate: 1/20ms, queue: {timeout: 1m}}}", new(fakeClock).newStore())
	for range 3 {
		n.assertFields("/v1/check", addressCheck, "allowed", "true", "delay_sec", "")
	}
	testutil.AssertEqual(t, "delayed checks", n.opts.Engine.Stats().Limits[0].DelayedCount, 2)
}
