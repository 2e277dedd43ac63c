package accesslog

import (
	"cmp"
	"container/heap"
	"math"
	"slices"
)

const (
	pageSize = 2048
	// maxQueuedPages is the capacity of merger.output. Three more pages are in use:
	// the consumer's current and previous pages, and the one being filled.
	maxQueuedPages = 4
)

// A merger merges the records of all files in timestamp order. It sorts each batch,
// and emits the records that precede the watermark of every unfinished file.
type merger struct {
	readers []*fileReader
	batches batchHeap

	output     chan []Entry
	pages      [maxQueuedPages + 3][]Entry // ring buffer
	pageIndex  int
	entryCount int
}

func newMerger(l *Log) *merger {
	m := &merger{output: make(chan []Entry, maxQueuedPages)}
	for _, f := range l.files {
		m.readers = append(m.readers, l.newFileReader(f))
	}
	for i := range m.pages {
		m.pages[i] = make([]Entry, pageSize)
		if n := len(l.opts.ExtraFields); n > 0 {
			extraValues := make([]string, n*pageSize)
			for j := range m.pages[i] {
				m.pages[i][j].ExtraValues = extraValues[j*n:][:n]
			}
		}
	}
	return m
}

func (m *merger) mergeFiles() (stats Stats, err error) {
	defer func() {
		for _, reader := range m.readers {
			reader.close()
			stats.merge(reader.stats)
		}
	}()
	for batchCount := int64(0); ; batchCount++ {
		index, watermark := m.findMinWatermark()
		m.emitBefore(watermark)
		if index < 0 {
			m.flushPage()
			return stats, nil
		}
		b, err := m.readers[index].readBatch()
		if err != nil {
			return stats, err
		}
		if b.sequence = int64(index)<<40 + batchCount; len(b.records) > 0 {
			slices.SortFunc(b.records, func(a, b record) int {
				if a.time != b.time {
					return cmp.Compare(a.time, b.time)
				}
				return cmp.Compare(a.fieldOffset, b.fieldOffset)
			})
			heap.Push(&m.batches, b)
		}
	}
}

// findMinWatermark returns the index and watermark of the unfinished reader with the
// lowest watermark, or -1 and math.MaxInt64 if all readers have finished.
func (m *merger) findMinWatermark() (index int, watermark int64) {
	index, watermark = -1, math.MaxInt64
	for i, reader := range m.readers {
		if !reader.finished && reader.watermark < watermark {
			index, watermark = i, reader.watermark
		}
	}
	return index, watermark
}

func (m *merger) emitBefore(watermark int64) {
	for len(m.batches) > 0 && m.batches[0].records[0].time < watermark {
		b := m.batches[0]
		b.popEntry(&m.pages[m.pageIndex][m.entryCount])
		if m.entryCount++; m.entryCount == pageSize {
			m.flushPage()
		}
		if len(b.records) == 0 {
			heap.Pop(&m.batches)
		} else {
			heap.Fix(&m.batches, 0)
		}
	}
}

func (m *merger) flushPage() {
	if m.entryCount > 0 {
		m.output <- m.pages[m.pageIndex][:m.entryCount]
		m.pageIndex, m.entryCount = (m.pageIndex+1)%len(m.pages), 0
	}
}

// batchHeap is a min-heap ordered by the timestamp of the first record.
type batchHeap []*batch

func (h batchHeap) Len() int      { return len(h) }
func (h batchHeap) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *batchHeap) Push(b any)   { *h = append(*h, b.(*batch)) }

func (h batchHeap) Less(i, j int) bool {
	a, b := h[i].records[0].time, h[j].records[0].time
	return a < b || a == b && h[i].sequence < h[j].sequence
}

func (h *batchHeap) Pop() any {
	last := len(*h) - 1
	b := (*h)[last]
	*h = slices.Delete(*h, last, last+1)
	return b
}
