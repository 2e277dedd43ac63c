package gateway

import "time"

// disconnectWatchDelay is the upstream latency after which an HTTP/1.1 client is watched for
// a disconnect. Most responses arrive sooner, and need no goroutine or system call for the watch.
const disconnectWatchDelay = 25 * time.Millisecond

// backgroundRead gives a second goroutine exclusive use of the client's input, while the
// serving goroutine waits for the upstream.
type backgroundRead struct {
	task   func(*exchange) // nil if no background read is scheduled or running
	timer  *time.Timer
	signal chan struct{} // receives once when task becomes interruptible, and once when it returns
}

// startBackgroundRead runs task in a new goroutine after delay, unless
// abortBackgroundRead is called first.
func (x *exchange) startBackgroundRead(delay time.Duration, task func(*exchange)) {
	read := &x.backgroundRead
	if read.timer == nil {
		read.signal = make(chan struct{}, 2)
		read.timer = time.AfterFunc(time.Hour, x.runBackgroundRead)
		read.timer.Stop()
	}
	read.task = task
	if delay == 0 {
		go x.runBackgroundRead()
	} else {
		read.timer.Reset(delay)
	}
}

func (x *exchange) runBackgroundRead() {
	defer func() {
		if p := recover(); p != nil {
			x.gateway.logPanic(p)
			x.conn.forceClose()
		}
		x.backgroundRead.signal <- struct{}{}
	}()
	x.client.setReadInterrupted(false)
	x.backgroundRead.signal <- struct{}{}
	x.backgroundRead.task(x)
}

// abortBackgroundRead cancels a scheduled task, or interrupts a running task's read and
// waits for it to return.
func (x *exchange) abortBackgroundRead() {
	read := &x.backgroundRead
	if read.task != nil && !read.timer.Stop() {
		<-read.signal
		x.client.setReadInterrupted(true)
		<-read.signal
	}
	read.task = nil
}

// startDisconnectWatch watches for a client disconnect, starting after delay, until
// abortBackgroundRead. It does nothing for HTTP/2, whose frame reader detects disconnects.
func (x *exchange) startDisconnectWatch(delay time.Duration) {
	if !x.isHTTP2 {
		x.startBackgroundRead(delay, func(x *exchange) { x.client.watchDisconnect() })
	}
}
