package policy

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/policy/rational"
	"github.com/weir/weir/store"
)

var (
	errInvalidAmount = errors.New("must be a number from 0 to 10^12")
	errCostTooLarge  = errors.New("the cost is over 10^12")
)

// parseAmount parses a number from a request or a response.
func parseAmount(text string) (rational.Number, error) {
	if text == "" { // ParseFloat would allocate an error for each absent response field
		return rational.Number{}, errInvalidAmount
	}
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || strings.ContainsAny(text, "xX") || !(n >= 0 && n <= store.MaxUnits) {
		return rational.Number{}, errInvalidAmount
	}
	return rational.FromFloat(n), nil
}

// A costValue is the value of an expression for one request.
type costValue struct {
	amount   rational.Number // valid if isPresent
	presence costPresence
	// settle is set if amount is a reservation.
	settle *CostExpression
}

// costPresence is ordered so that a sum or a maximum has the highest presence of its operands.
// A response without usage then keeps its reservation, and is not charged only a fixed fee.
type costPresence uint8

const (
	costAbsent     costPresence = iota
	costKnown                   // from the policy or the request
	costUnreported              // absent, because the response lacks a field
	costReported                // from the response
)

func (v costValue) isPresent() bool { return v.presence == costKnown || v.presence == costReported }

// getAmount returns v.amount, or the default cost of 1 if v is absent.
func (v costValue) getAmount() rational.Number {
	if v.isPresent() {
		return v.amount
	}
	return rational.New(1, 1)
}

// A costEvaluator evaluates expressions for one request.
type costEvaluator struct {
	evaluation *Evaluation
	// ignoresAttributes makes every costAttribute absent, because the caller supplied the amount.
	ignoresAttributes bool
	// visitsAllBranches also evaluates the operands that a response could select.
	visitsAllBranches bool

	responseHeaders map[string]string
	responseFields  []string
	// err is the first request error.
	err error
}

// resolveCost returns the amount to charge on admission, and the expression that
// settles it, or nil if it is final.
func (l *Limit) resolveCost(e *Evaluation) (amount int64, settle *CostExpression, err error) {
	isConstant := l.cost != nil && l.cost.kind == costConstant
	amount, isSupplied := 1, false
	if e.input.Cost != nil && !isConstant {
		amount, isSupplied = *e.input.Cost, true
	} else if e.input.LimitCosts != nil {
		if supplied, found := e.input.LimitCosts[l.Name]; found {
			amount, isSupplied = supplied, true
		}
	}
	switch {
	case l.cost == nil, isSupplied && !l.cost.settles:
		return amount, nil, nil
	case isConstant:
		return l.cost.number.CeilClamped(), nil, nil
	}
	evaluator := costEvaluator{evaluation: e, ignoresAttributes: isSupplied}
	value := evaluator.evaluateExpression(l.cost)
	if !isSupplied {
		amount = value.getAmount().CeilClamped()
	}
	if settle = value.settle; settle != nil {
		// The request body is gone by settlement, and an invalid attribute must fail the
		// request now, so this caches every attribute that settle can read.
		if amount = max(amount, 1); settle.readsRequest {
			evaluator.visitsAllBranches = true
			evaluator.evaluateExpression(settle)
		}
	}
	if evaluator.err == nil && amount > store.MaxUnits {
		return 0, nil, errCostTooLarge
	}
	return amount, settle, evaluator.err
}

// EvaluateSettledCost evaluates m.Settle for a response. m must be one of e.Matches, and
// fields has the values of [Policy.ResponseFields]. found is false if the value is absent.
func (e *Evaluation) EvaluateSettledCost(m *Match, headers map[string]string, fields []string) (cost int64, found bool) {
	e.currentLimit = m.Limit
	evaluator := costEvaluator{evaluation: e, responseHeaders: headers, responseFields: fields}
	value := evaluator.evaluateExpression(m.Settle)
	return min(value.getAmount().CeilClamped(), store.MaxUnits), value.isPresent()
}

// validateLimitCosts returns an error for an unknown name in Input.LimitCosts, because a
// misspelled limit would otherwise be charged its default cost.
func (e *Evaluation) validateLimitCosts() error {
	for name := range e.input.LimitCosts {
		if _, err := e.policy.FindLimit(name); err != nil {
			return fmt.Errorf("cost: %w", err)
		}
	}
	return nil
}

func (c *costEvaluator) evaluateExpression(x *CostExpression) (value costValue) {
	switch x.kind {
	case costConstant:
		return costValue{amount: x.number, presence: costKnown}
	case costAttribute:
		return c.evaluateAttribute(x.attribute)
	case costResponseHeader, costResponseField:
		if amount, err := parseAmount(c.readResponseText(x)); err == nil {
			return costValue{amount: amount, presence: costReported}
		}
		return costValue{presence: costUnreported}
	case costSum, costMax:
		return c.combineOperands(x)
	case costFirst:
		return c.findFirstOperand(x)
	case costTable:
		return c.evaluateTable(x)
	}
	switch value = c.evaluateExpression(x.operands[0]); {
	case x.kind == costReservation:
		value.settle = x.operands[1]
	case !value.isPresent():
	case x.kind == costProduct:
		value.amount = value.amount.Mul(x.number)
	case x.kind == costQuotient:
		value.amount = value.amount.Mul(rational.New(1, x.divisor))
	case x.kind == costAtLeastOne && value.amount.CeilClamped() == 0:
		value.amount = rational.New(1, 1)
	}
	return value
}

// evaluateAttribute records an error for invalid text, because the client controls it.
func (c *costEvaluator) evaluateAttribute(a *Attribute) costValue {
	if c.ignoresAttributes {
		return costValue{}
	}
	text, err := c.evaluation.readAttribute(a)
	if text != "" {
		amount, parseErr := parseAmount(text)
		if parseErr == nil {
			return costValue{amount: amount, presence: costKnown}
		}
		err = wrapValueError(a, parseErr)
	}
	c.err = cmp.Or(c.err, err)
	return costValue{}
}

func (c *costEvaluator) readResponseText(x *CostExpression) string {
	if x.kind == costResponseField && c.responseFields != nil {
		return c.responseFields[x.fieldIndex]
	}
	return c.responseHeaders[x.headerName]
}

// combineOperands returns the sum or the maximum of the operands that are present.
func (c *costEvaluator) combineOperands(x *CostExpression) (result costValue) {
	hasAmount := false
	for _, operand := range x.operands {
		value := c.evaluateExpression(operand)
		switch result.presence = max(result.presence, value.presence); {
		case !value.isPresent():
		case hasAmount && x.kind == costSum:
			result.amount = result.amount.Add(value.amount)
		case !hasAmount || value.amount.Cmp(result.amount) > 0:
			result.amount, hasAmount = value.amount, true
		}
	}
	return result
}

func (c *costEvaluator) findFirstOperand(x *CostExpression) (result costValue) {
	for _, operand := range x.operands {
		value := c.evaluateExpression(operand)
		// An operand that reads the response may be present on admission and absent later.
		if value.isPresent() && (!c.visitsAllBranches || !operand.readsResponse) {
			return value
		}
		if value.presence == costUnreported {
			result = value
		}
	}
	return result
}

func (c *costEvaluator) evaluateTable(x *CostExpression) (result costValue) {
	switch {
	case x.responseKey != nil && c.visitsAllBranches:
		return c.combineOperands(x)
	case x.responseKey != nil:
		return c.evaluateExpression(cmp.Or(x.table.cases[c.readResponseText(x.responseKey)], x.table.fallback).fixed)
	case x.table.tableAttribute.name != "route":
		selected, err := x.table.resolveCase(c.evaluation)
		c.err = cmp.Or(c.err, err)
		return c.evaluateExpression(selected.fixed)
	}
	// If the case depends on how the backend normalizes the path, the highest total applies.
	isFirst, costlierOrder := true, 1
	if x.isNegated {
		costlierOrder = -1
	}
	for candidate := range x.table.iteratePathCases(c.evaluation) {
		if value := c.evaluateExpression(candidate.fixed); isFirst || value.getAmount().Cmp(result.getAmount()) == costlierOrder {
			result, isFirst = value, false
		}
	}
	return result
}
