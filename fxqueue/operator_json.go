package fxqueue

import "unicode/utf8"

// The objects that the operator's routes answer with. Scripts depend on these names.

func consumerObject(s ConsumerStatus) object {
	o := object{"stream": s.Stream, "name": s.Name, "state": s.State, "lag": s.Lag, "pendingAcks": s.PendingAcks, "oldestAgeSeconds": s.OldestAge.Seconds()}
	if s.Reason != "" {
		o["reason"] = s.Reason
	}
	return o
}

// letterObject and wholeLetterObject also give in base64 whatever a JSON string cannot hold.
func letterObject(l Letter) object {
	o := object{
		"id": l.ID, "state": l.State, "stream": l.Stream, "consumer": l.Consumer, "time": l.Time.UTC(),
		"error": l.Error, "attempts": l.Attempts, "subject": l.Subject, "sequence": l.Sequence,
	}
	if l.Problem != "" {
		o["problem"] = l.Problem
	}
	if !l.Published.IsZero() {
		o["published"] = l.Published
	}
	if !utf8.ValidString(l.Subject) {
		o["subjectBase64"] = []byte(l.Subject)
	}
	return o
}

func wholeLetterObject(l Letter) object {
	o := letterObject(l)
	headers, binary := map[string][]string{}, map[string][][]byte{}
	for name, values := range l.Header {
		headers[name] = values
		var raw [][]byte
		text := true
		for _, value := range values {
			raw, text = append(raw, []byte(value)), text && utf8.ValidString(value)
		}
		if !text {
			binary[name] = raw
		}
	}
	o["headers"], o["dataBase64"] = headers, append([]byte{}, l.Data...)
	if len(binary) > 0 {
		o["headersBase64"] = binary
	}
	if utf8.Valid(l.Data) {
		o["data"] = string(l.Data)
	}
	return o
}
