package http2

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	frames "golang.org/x/net/http2"
)

// An operation is three bytes: one of these codes, a stream selector and an argument.
const (
	opRequest = iota
	opUpload
	opFields
	opData
	opTrailers
	opReset
	opStreamWindow
	opConnWindow
	opSettings
	opPing
	opSleep
	opShutdown
	opToggleReading
	opRawFrame
	opWait
	opCount
)

var (
	fuzzPaths   = []string{"/echo", "/ok", "/wait", "/data/100", "/data/200000", "/header/9000", "/no-response", "/ignore-abort"}
	fuzzSizes   = []uint32{0, 1, 5, 1000, 5000, maxFrameSize - 256, 1 << 20, maxWindow}
	fuzzBudgets = []int64{largeBudget, workerCost, 3*workerCost + maxFrameSize, 300 << 10}
	fuzzFields  = [][]string{
		{"a", "b"}, {"content-length", "5"}, {"content-length", "0"}, {"cookie", strings.Repeat("c", 3000)},
		{"large", strings.Repeat("~", MaxHeaderListSize)}, {"te", "trailers"}, {"host", "h"}, {"connection", "close"},
		{":path", "/"}, {":method", "CONNECT"}, {":authority", "a"}, {":scheme", "http"}, {":method", "GET"}, {"A", "b"}, {"a", "\r\n"}, {"", ""},
	}
)

// FuzzFrameSequence relies on the checks of peer and testHandler: valid output within the
// windows, well-formed requests, and no deadlock or leak.
func FuzzFrameSequence(f *testing.F) {
	for budgetIndex := range uint8(len(fuzzBudgets)) {
		f.Add(budgetIndex, []byte{opUpload, 0, 0, opData, 0, 4, opWait, 0, 0, opTrailers, 0, 0, opWait, 0, 0, opRequest, 0, 5})
		f.Add(budgetIndex, []byte{opSettings, 0, 0, opRequest, 0, 4, opRequest, 0, 4, opStreamWindow, 1, 6, opWait, 0, 0, opConnWindow, 0, 6, opReset, 0, 0, opSleep, 0, 70})
		f.Add(budgetIndex, []byte{opUpload, 1, 0, opShutdown, 0, 0, opPing, 1, 1, opRequest, 0, 1, opData, 1, 10})
		f.Add(budgetIndex, []byte{opToggleReading, 0, 0, opRequest, 0, 4, opRequest, 4, 5, opSleep, 0, 1, opFields, 0xb8, 0x0c, opRawFrame, 0, 2})
	}
	f.Fuzz(func(t *testing.T, budgetIndex uint8, program []byte) {
		runPeer(t, selectItem(fuzzBudgets, budgetIndex), func(p *peer) {
			for program = program[:min(len(program), 3*200)]; len(program) >= 3 && p.writeErr == nil; program = program[3:] {
				p.runOperation(program[0]%opCount, program[1], program[2])
			}
			synctest.Wait()
		})
	})
}

func selectItem[T any](items []T, index byte) T { return items[int(index)%len(items)] }

func (p *peer) runOperation(code, selector, argument byte) {
	// The selector counts back from the newest stream, so most frames address an existing stream.
	id := p.nextID - 2*min(1+uint32(selector%8), p.nextID/2)
	size, flag := selectItem(fuzzSizes, argument), argument&8 != 0
	switch code {
	case opRequest, opUpload:
		fields := newRequestFields(selectItem(fuzzPaths, argument), selectItem(fuzzFields, selector)...)
		p.sendBlock(p.allocateID(), code == opRequest, p.encodeFields(fields...), selectItem([]int{maxFrameSize, 500}, argument>>3))
	case opFields:
		var fields []string
		for _, index := range []byte{selector, selector >> 4, argument, argument >> 4} {
			fields = append(fields, selectItem(fuzzFields, index)...)
		}
		p.sendFields(true, fields...)
	case opData:
		p.sendData(id, flag, testData[:min(size, maxFrameSize-256)], selectItem([][]byte{nil, make([]byte, 200)}, argument>>4))
	case opTrailers:
		p.sendBlock(id, argument < 128, p.encodeFields(selectItem(fuzzFields, argument)...), maxFrameSize)
	case opReset:
		_ = p.WriteRSTStream(id, frames.ErrCodeCancel)
	case opStreamWindow:
		p.grantWindow(id, size)
	case opConnWindow:
		p.grantWindow(0, size)
	case opSettings:
		p.sendSettings(frames.Setting{ID: selectItem([]frames.SettingID{frames.SettingInitialWindowSize, frames.SettingHeaderTableSize}, selector), Val: size})
	case opPing:
		_ = p.WritePing(selector%2 == 1, [8]byte{argument})
	case opSleep:
		time.Sleep(time.Duration(argument) * time.Second)
	case opShutdown:
		p.server.Shutdown()
	case opToggleReading:
		if synctest.Wait(); len(p.readGate) == 0 {
			p.stopReading()
		} else {
			p.resumeReading()
		}
	case opRawFrame: // only frame types that do not affect the peer's tracked state
		frameType := selectItem([]frames.FrameType{frames.FramePriority, frames.FrameRSTStream, frames.FramePushPromise, frames.FramePing, frames.FrameGoAway, frames.FrameContinuation, 0xf0}, argument)
		_ = p.WriteRawFrame(frameType, frames.Flags(selector), id*uint32(argument>>7), testData[:argument>>3&15])
	case opWait:
		synctest.Wait()
	}
}
