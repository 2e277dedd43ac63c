package policy

import (
	"net/textproto"
	"slices"

	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/rational"
)

// A CostExpression is a node in the tree of a limit's "cost". For one request, it is
// either absent or a rational number. It is immutable.
type CostExpression struct {
	// InBody reports whether the expression reads the response body.
	InBody                      bool
	readsRequest, readsResponse bool
	// settles is set for costReservation, and for a table that has such a case.
	settles bool

	kind costKind
	// number is the value of costConstant or the factor of costProduct.
	number  rational.Number
	divisor int64
	// attribute is the source of costAttribute. For a response field it has only a name.
	attribute  *Attribute
	headerName string
	fieldIndex int // index into Policy.ResponseFields
	// operands has every child, including a table's cases and its responseKey.
	operands []*CostExpression

	table *Selector[*CostExpression]
	// responseKey selects the case of table. It is nil if a request attribute does.
	responseKey *CostExpression
	// isNegated is set for a table whose value lowers the total.
	isNegated bool
}

type costKind uint8

const (
	costConstant costKind = iota
	costAttribute
	costResponseHeader
	costResponseField
	costSum
	costFirst
	costMax
	costProduct
	costQuotient
	costAtLeastOne
	costTable
	costReservation // the operands are "reserve" and "settle"
)

// NewConstantCost returns the expression whose value is amount.
func NewConstantCost(amount int64) *CostExpression {
	return &CostExpression{number: rational.New(amount, 1)}
}

// NewAttributeCost returns the number in attribute. Any other text is a request error.
func NewAttributeCost(attribute *Attribute) *CostExpression {
	return &CostExpression{kind: costAttribute, readsRequest: true, attribute: attribute}
}

// NewResponseHeaderCost returns the number in the response header headerName. text is
// the reference as written.
func NewResponseHeaderCost(text, headerName string) *CostExpression {
	return &CostExpression{
		kind: costResponseHeader, readsResponse: true, attribute: &Attribute{name: text}, headerName: textproto.CanonicalMIMEHeaderKey(headerName),
	}
}

// AddResponseField returns the number in field of a response body. text is the
// reference as written.
func (b *Builder) AddResponseField(text string, field body.Field) *CostExpression {
	p := b.policy
	index := slices.IndexFunc(p.responseFields, func(existing body.Field) bool { return slices.Equal(existing, field) })
	if index < 0 {
		index, p.responseFields = len(p.responseFields), append(p.responseFields, field)
	}
	return &CostExpression{kind: costResponseField, InBody: true, readsResponse: true, attribute: &Attribute{name: text}, fieldIndex: index}
}

// ResponseFields lists the response body fields that cost expressions refer to.
func (p *Policy) ResponseFields() []body.Field { return p.responseFields }

// NewSumCost returns the sum of the operands that are present.
func NewSumCost(operands ...*CostExpression) *CostExpression {
	return newCompoundCost(CostExpression{kind: costSum}, operands...)
}

// NewFirstCost returns the first of the operands that is present.
func NewFirstCost(operands ...*CostExpression) *CostExpression {
	return newCompoundCost(CostExpression{kind: costFirst}, operands...)
}

// NewMaxCost returns the largest of the operands that are present.
func NewMaxCost(operands ...*CostExpression) *CostExpression {
	return newCompoundCost(CostExpression{kind: costMax}, operands...)
}

// NewProductCost returns operand multiplied by factor.
func NewProductCost(operand *CostExpression, factor rational.Number) *CostExpression {
	return newCompoundCost(CostExpression{kind: costProduct, number: factor}, operand)
}

// NewQuotientCost returns operand divided by divisor, which must be positive.
func NewQuotientCost(operand *CostExpression, divisor int64) *CostExpression {
	return newCompoundCost(CostExpression{kind: costQuotient, divisor: divisor}, operand)
}

// NewAtLeastOneCost returns operand, raised to 1 if it is present and lower.
func NewAtLeastOneCost(operand *CostExpression) *CostExpression {
	return newCompoundCost(CostExpression{kind: costAtLeastOne}, operand)
}

// NewReservationCost returns the cost that charges reserve on admission, and is then
// corrected to settle. It may be an operand only of a table.
func NewReservationCost(reserve, settle *CostExpression) *CostExpression {
	return newCompoundCost(CostExpression{kind: costReservation, settles: true}, reserve, settle)
}

// NewTableCost returns the case that table selects. Each case must be a fixed selector.
// responseKey is the response field whose Attribute keys table, or nil for a request attribute.
// isNegated is set if a higher case lowers the total.
func NewTableCost(table *Selector[*CostExpression], responseKey *CostExpression, isNegated bool) *CostExpression {
	var operands []*CostExpression
	for _, operand := range table.IterateLeaves() {
		if operand != nil { // nil replaces a missing default, which is a compile error
			operands = append(operands, operand)
		}
	}
	if responseKey != nil {
		operands = append(operands, responseKey)
	}
	return newCompoundCost(CostExpression{kind: costTable, table: table, responseKey: responseKey, readsRequest: responseKey == nil, isNegated: isNegated}, operands...)
}

// newCompoundCost sets the operands of x. If its value is constant, it returns that constant.
func newCompoundCost(x CostExpression, operands ...*CostExpression) *CostExpression {
	x.operands = operands
	for _, operand := range operands {
		x.InBody, x.settles = x.InBody || operand.InBody, x.settles || operand.settles
		x.readsRequest, x.readsResponse = x.readsRequest || operand.readsRequest, x.readsResponse || operand.readsResponse
	}
	if x.readsRequest || x.readsResponse || x.settles || len(operands) == 0 {
		return &x
	}
	return &CostExpression{number: new(costEvaluator).evaluateExpression(&x).getAmount()}
}

// Attribute returns the attribute or response field that x is, or nil for any other expression.
func (x *CostExpression) Attribute() *Attribute { return x.attribute }

// ReadsResponse reports whether x reads a response header or field.
func (x *CostExpression) ReadsResponse() bool { return x.readsResponse }

// VisitHeaders calls visitHeader with the name of each response header that x reads.
func (x *CostExpression) VisitHeaders(visitHeader func(name string)) {
	if x.headerName != "" {
		visitHeader(x.headerName)
	}
	for _, operand := range x.operands {
		operand.VisitHeaders(visitHeader)
	}
}

// ListConstantCharges lists the constant amounts that the cost x can charge on admission.
// x may be nil.
func (x *CostExpression) ListConstantCharges() (amounts []int64) {
	switch {
	case x == nil:
	case x.kind == costConstant:
		return []int64{x.number.CeilClamped()}
	case x.kind == costReservation:
		return x.operands[0].ListConstantCharges()
	case x.kind == costTable:
		for _, operand := range x.operands {
			amounts = append(amounts, operand.ListConstantCharges()...)
		}
	}
	return amounts
}
