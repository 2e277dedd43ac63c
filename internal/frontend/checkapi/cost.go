package checkapi

import (
	"fmt"

	"github.com/weir/weir/store"
)

// A costField is the "cost" of a check or a settlement: absent, one amount for all
// limits, or an amount for each limit that it names.
type costField struct {
	amount     int64
	hasAmount  bool
	limitCosts map[string]int64
}

// getAmount returns the amount for all limits, or nil.
func (f *costField) getAmount() *int64 {
	if f.hasAmount {
		return &f.amount
	}
	return nil
}

func (f *costField) readJSON(reader jsonReader) (err error) {
	if *f = (costField{hasAmount: reader.PeekKind() != '{'}); f.hasAmount {
		f.amount, err = reader.readInt("cost", 0, store.MaxUnits)
		return err
	}
	f.limitCosts = make(map[string]int64)
	return reader.readObject("cost", func(name string) (err error) {
		if f.limitCosts[name], err = reader.readInt("its value", 0, store.MaxUnits); err != nil {
			return fmt.Errorf("cost names the limit %.80q, and %w", name, err)
		}
		if len(f.limitCosts) > store.MaxChecks {
			return fmt.Errorf("cost names more than %d limits", store.MaxChecks)
		}
		return nil
	})
}
