package policy

import (
	"fmt"
	"slices"
	"strings"
)

// maxCostDescriptionBytes is the length above which an expression is summarized.
const maxCostDescriptionBytes = 400

// describeCases calls addSentence for each case of the cost x. caseDescription has the
// conditions of the enclosing tables.
func (x *CostExpression) describeCases(caseDescription string, addSentence func(caseDescription, format string, args ...any)) {
	switch x.kind {
	case costTable:
		for description, operand := range x.table.IterateLeaves() {
			operand.describeCases(strings.TrimPrefix(caseDescription+", "+description, ", "), addSentence)
		}
	case costReservation:
		addSentence(caseDescription, "a request reserves %s, and is settled by %s", x.operands[0].Describe(), x.operands[1].Describe())
	default:
		addSentence(caseDescription, "a request costs %s", x.Describe())
	}
}

// Describe returns x as a formula, or a summary if that is too long to read.
func (x *CostExpression) Describe() string {
	if text := x.formatFormula(); len(text) <= maxCostDescriptionBytes {
		return text
	}
	names := x.appendFieldNames(nil)
	slices.Sort(names)
	if names = slices.Compact(names); len(names) > 3 {
		return fmt.Sprintf("a formula of %s and %d other fields", strings.Join(names[:2], ", "), len(names)-2)
	}
	return "a formula of " + strings.Join(names, ", ")
}

func (x *CostExpression) appendFieldNames(names []string) []string {
	if x.attribute != nil {
		names = append(names, x.attribute.name)
	} else if x.table != nil {
		names = append(names, x.table.tableAttribute.name)
	}
	for _, operand := range x.operands {
		names = operand.appendFieldNames(names)
	}
	return names
}

func (x *CostExpression) formatFormula() string {
	switch x.kind {
	case costConstant:
		return x.number.String()
	case costSum:
		return joinFormatted(x.operands, " plus ", (*CostExpression).formatOperand)
	case costFirst:
		return joinFormatted(x.operands, " or else ", (*CostExpression).formatOperand)
	case costMax:
		return "the largest of " + joinFormatted(x.operands, " and ", (*CostExpression).formatOperand)
	case costProduct:
		return x.operands[0].formatOperand() + " times " + x.number.String()
	case costQuotient:
		return fmt.Sprint(x.operands[0].formatOperand(), " divided by ", x.divisor)
	case costAtLeastOne:
		return x.operands[0].formatFormula() + " (at least 1)"
	case costTable:
		var cases []string
		for description, operand := range x.table.IterateLeaves() {
			cases = append(cases, operand.formatOperand()+" for "+description)
		}
		return strings.Join(cases, "; ")
	}
	return x.attribute.name
}

// formatOperand is formatFormula, in parentheses if x has several operands.
func (x *CostExpression) formatOperand() string {
	if len(x.operands) > 1 {
		return "(" + x.formatFormula() + ")"
	}
	return x.formatFormula()
}
