package compiler

import (
	"errors"
	"math"
	"math/big"
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/rational"
	"github.com/weir/weir/store"
)

// A costCompiler compiles the expression at one position of a cost. It is passed by value,
// so a change applies only to the operands of the current node.
type costCompiler struct {
	*compiler
	// isTotal is set if the expression's value is the whole charge on admission.
	isTotal bool
	// allowsReservation is set where "reserve" and "settle" may appear.
	allowsReservation bool
	// isNegated is set if a higher value lowers the total.
	isNegated bool
	// settleAttributes is nil outside "settle". It collects the request attributes read as amounts.
	settleAttributes *[]yamlfile.Node
}

// compileCost returns nil if n is absent.
func (c *compiler) compileCost(n yamlfile.Node) *policy.CostExpression {
	if !n.Present() {
		return nil
	}
	cost := costCompiler{compiler: c, isTotal: true, allowsReservation: true}.compileExpression(n)
	if slices.ContainsFunc(cost.ListConstantCharges(), func(amount int64) bool { return amount > store.MaxUnits }) {
		n.Errorf("the cost is over 10^12; use a larger unit")
	}
	return cost
}

// newOperandCompiler returns the compiler of a value that is combined with others, or scaled.
func (c costCompiler) newOperandCompiler() costCompiler {
	c.isTotal, c.allowsReservation = false, false
	return c
}

func (c costCompiler) compileExpression(n yamlfile.Node) *policy.CostExpression {
	switch {
	case n.IsList():
		return policy.NewSumCost(c.compileOperands(n)...)
	case n.IsMap():
		return c.compileMap(n)
	case !nameSyntax.MatchString(n.NonEmptyString()):
		return policy.NewConstantCost(n.Int(0, store.MaxUnits, 1))
	}
	if field := c.compileResponseField(n); field != nil {
		return field
	}
	attribute := c.addDependency(n)
	if c.settleAttributes != nil {
		*c.settleAttributes = append(*c.settleAttributes, n)
	}
	if c.isNegated && attribute.IsClientControlled() {
		c.addWarningf(n, "the client controls %s, which is subtracted, and so can lower its own cost", attribute.Name())
	}
	if c.isTotal { // a client must not make its request free by sending 0
		return policy.NewAtLeastOneCost(policy.NewAttributeCost(attribute))
	}
	return policy.NewAttributeCost(attribute)
}

func (c costCompiler) compileOperands(n yamlfile.Node) (operands []*policy.CostExpression) {
	for _, item := range n.NonEmptyItems() {
		operands = append(operands, c.newOperandCompiler().compileExpression(item))
	}
	return operands
}

// compileResponseField returns nil if n does not refer to the response.
func (c costCompiler) compileResponseField(n yamlfile.Node) *policy.CostExpression {
	text := n.NonEmptyString()
	if nameSyntax.FindString(text) != "response" {
		return nil
	}
	if c.settleAttributes == nil {
		n.ReportInvalid("is not known before the response; write \"cost: {reserve: ESTIMATE, settle: ...}\"")
	}
	segments, _ := splitReference(text)
	switch {
	case len(segments) < 3 || segments[1] != "headers" && segments[1] != "body":
		reportNotInResponse(n)
		return policy.NewResponseHeaderCost(text, "")
	case segments[1] == "headers":
		return policy.NewResponseHeaderCost(text, strings.Join(segments[2:], "."))
	}
	return c.builder.AddResponseField(text, segments[2:])
}

func reportNotInResponse(n yamlfile.Node) {
	n.ReportInvalid("is not in the response; write response.headers.NAME or response.body.FIELD")
}

// compileMap applies the modifiers in the order "per", "default", "times". In a table,
// "default" is a case instead.
func (c costCompiler) compileMap(n yamlfile.Node) (x *policy.CostExpression) {
	entries, fields := n.Entries(), make(yamlfile.Fields)
	for _, entry := range entries {
		fields[entry.Name] = entry.Value
	}
	isTable := fields["by"].Present()
	if !isTable && (fields["reserve"].Present() || fields["settle"].Present()) {
		return c.compileReservation(n)
	}
	if isTable && c.isTotal {
		c.checkTableModifiers(entries)
	}
	var factor rational.Number
	if fields["times"].Present() {
		factor, c = readFactor(fields["times"]), c.newOperandCompiler()
		c.isNegated = c.isNegated != (factor.Cmp(rational.New(0, 1)) < 0)
	}
	operandCompiler := c
	if operandCompiler.allowsReservation = c.allowsReservation && isTable; fields["per"].Present() {
		operandCompiler = c.newOperandCompiler()
	}
	if isTable {
		x = operandCompiler.compileTable(n, entries, fields["by"])
	} else {
		x = operandCompiler.compileOperator(n, fields)
	}
	if fields["per"].Present() {
		isAttribute := x.Attribute() != nil
		if x = policy.NewQuotientCost(x, fields["per"].Int(1, store.MaxUnits, 1)); c.isTotal && isAttribute {
			x = policy.NewAtLeastOneCost(x)
		}
	}
	if !isTable && fields["default"].Present() {
		if fields["per"].Present() && (fields["times"].Present() || !fields["from"].Present()) {
			c.addWarningf(fields["default"], "per does not divide default; to divide it, write {from: {..., default: N}, per: N}")
		}
		c.allowsReservation = false
		x = policy.NewFirstCost(x, c.compileExpression(fields["default"]))
	}
	if fields["times"].Present() {
		x = policy.NewProductCost(x, factor)
	}
	return x
}

// checkTableModifiers reports a "per" or "times" that may be meant as a case of a table, as
// it was in release 0.1.0. Only a whole number or an expression can be a case's cost.
func (c costCompiler) checkTableModifiers(entries []yamlfile.Entry) {
	isBeforeDefault := true
	for _, entry := range entries {
		if isBeforeDefault = isBeforeDefault && entry.Name != "default"; !isTableModifier(entry) {
			continue
		}
		if !entry.Value.IsMap() && !entry.Value.IsList() {
			if number, err := yamlfile.ParseNumber(entry.Value.NonEmptyString()); err == nil && (number < 0 || number != math.Trunc(number)) {
				continue
			}
		}
		const advice = "to modify the table, write {from: {by: ...}, %[1]s: N}; to match the value %[1]q, map it to another with a lookup"
		if isBeforeDefault {
			entry.Key.Errorf("%[1]s is among the cases, but a cost's table cannot have a case with that name; "+advice, entry.Name)
		} else {
			c.addWarningf(entry.Key, "%[1]s applies to every case, and is not a case itself; "+advice, entry.Name)
		}
	}
}

func isTableModifier(entry yamlfile.Entry) bool { return entry.Name == "per" || entry.Name == "times" }

// compileOperator compiles the "from", "first" or "max" of the map n.
func (c costCompiler) compileOperator(n yamlfile.Node, fields yamlfile.Fields) *policy.CostExpression {
	operators := slices.DeleteFunc([]string{"from", "first", "max"}, func(name string) bool { return !fields[name].Present() })
	if len(operators) == 0 {
		n.Errorf("a table needs \"by: ATTRIBUTE\", and any other cost from, first, max, or reserve and settle; add one")
		return policy.NewConstantCost(1)
	}
	n.Fields("from", "first", "max", "per", "times", "default")
	if len(operators) > 1 {
		n.Errorf("%s cannot be in one map; nest one in the other", strings.Join(operators, " and "))
	}
	switch operators[0] {
	case "first":
		return policy.NewFirstCost(c.compileOperands(fields["first"])...)
	case "max":
		return policy.NewMaxCost(c.compileOperands(fields["max"])...)
	}
	return c.compileExpression(fields["from"])
}

func (c costCompiler) compileTable(n yamlfile.Node, entries []yamlfile.Entry, key yamlfile.Node) *policy.CostExpression {
	var attribute *policy.Attribute
	responseKey := c.compileResponseField(key)
	if responseKey != nil {
		attribute = responseKey.Attribute()
	} else {
		attribute = c.addDependency(key)
	}
	entries = slices.DeleteFunc(entries, isTableModifier)
	tableCompiler := selectorCompiler[*policy.CostExpression]{compiler: c.compiler, kind: policy.CostKind, example: "1"}
	table := tableCompiler.compileTable(n, entries, attribute, func(n yamlfile.Node) *policy.Selector[*policy.CostExpression] {
		return policy.NewFixedSelector(c.compileExpression(n))
	})
	return policy.NewTableCost(table, responseKey, c.isNegated)
}

func (c costCompiler) compileReservation(n yamlfile.Node) *policy.CostExpression {
	if !c.allowsReservation {
		n.Errorf("reserve and settle must be the whole cost, or a case of a table without per or times; move them outward")
		return policy.NewConstantCost(1)
	}
	fields, reserve := n.Fields("reserve", "settle"), policy.NewConstantCost(1)
	if c.allowsReservation = false; fields["reserve"].Present() {
		reserve = c.compileExpression(fields["reserve"])
	}
	var attributes []yamlfile.Node
	settle := costCompiler{compiler: c.compiler, settleAttributes: &attributes}.compileExpression(config.RequireField(n, fields, "settle", "response.body.usage.total_tokens"))
	if len(attributes) > 0 && !settle.ReadsResponse() { // such as body.usage for response.body.usage
		reportNotInResponse(attributes[0])
	}
	return policy.NewReservationCost(reserve, settle)
}

// factorLengthSyntax bounds the digits and the exponent of "times", and so the size of every product.
var factorLengthSyntax = regexp.MustCompile(`^[^eE]{1,40}([eE][+-]?\d\d?)?$`)

// readFactor reads "times" from its text, because a float64 cannot represent a price such as 0.1.
func readFactor(n yamlfile.Node) rational.Number {
	text := n.NonEmptyString()
	approximation, err := yamlfile.ParseNumber(text)
	if errors.Is(err, yamlfile.ErrSeparator) {
		n.ReportInvalid("%v", err)
	}
	if err == nil && math.Abs(approximation) <= store.MaxUnits && factorLengthSyntax.MatchString(text) {
		if factor, ok := new(big.Rat).SetString(strings.ReplaceAll(text, "_", "")); ok {
			return rational.FromRat(factor)
		}
	}
	n.ReportInvalid("is not a decimal number from -10^12 to 10^12, of at most 40 characters")
	return rational.New(1, 1)
}
