package envoy

import (
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// A receivedRequest is a request as the codec decodes it.
type receivedRequest struct {
	message rls.RateLimitRequest
	// tooLarge is set if the encoded request exceeds maxMessageSize; message is then empty.
	tooLarge bool
}

// A codec is gRPC's protobuf codec, extended to receivedRequest. A client controls the size
// and the bytes of descriptor values, so neither may cause an error: Envoy admits the
// request when the call fails.
type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, message any) error {
	req, ok := message.(*receivedRequest)
	if !ok {
		return c.CodecV2.Unmarshal(data, message)
	}
	if req.tooLarge = data.Len() > maxMessageSize; req.tooLarge || c.CodecV2.Unmarshal(data, &req.message) == nil {
		return nil
	}
	req.message.Reset()
	return unmarshalWithoutUTF8Check(data.Materialize(), req.message.ProtoReflect())
}

// unmarshalWithoutUTF8Check merges data into message. It differs from
// proto.Unmarshal in that a singular string field may hold any bytes, as Envoy
// sends for a Latin-1 header. The message type must not be recursive.
func unmarshalWithoutUTF8Check(data []byte, message protoreflect.Message) error {
	for len(data) > 0 {
		number, wireType, size := protowire.ConsumeField(data)
		if size < 0 {
			return protowire.ParseError(size)
		}
		_, _, tagSize := protowire.ConsumeTag(data)
		value, _ := protowire.ConsumeBytes(data[tagSize:size])
		field := message.Descriptor().Fields().ByNumber(number)
		isDelimited := field != nil && wireType == protowire.BytesType

		var err error
		switch {
		case isDelimited && field.Kind() == protoreflect.StringKind && !field.IsList():
			message.Set(field, protoreflect.ValueOfString(string(value)))
		case isDelimited && field.Kind() == protoreflect.MessageKind && field.IsList():
			err = unmarshalWithoutUTF8Check(value, message.Mutable(field).List().AppendMutable().Message())
		default:
			err = proto.UnmarshalOptions{Merge: true}.Unmarshal(data[:size], message.Interface())
		}
		if err != nil {
			return err
		}
		data = data[size:]
	}
	return nil
}
