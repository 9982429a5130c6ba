-- Rows that stand for a bundle. Such a row is ready or in flight, and has the number of its first
-- message. It is cut wherever its messages part ways, and a piece of one is like any other message.

CREATE FUNCTION quantity_of(_sizes bytea) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN coalesce(octet_length(_sizes) / 2, 1);

-- An envelope is a MessagePack array with a header of three bytes, and its id comes first.
CREATE FUNCTION id_at(_bodies bytea, _start integer) RETURNS text LANGUAGE sql STABLE
RETURN convert_from(CASE get_byte(_bodies, _start + 2)
    WHEN 217 THEN substr(_bodies, _start + 5, get_byte(_bodies, _start + 3))
    WHEN 218 THEN substr(
        _bodies, _start + 6, get_byte(_bodies, _start + 3) * 256 + get_byte(_bodies, _start + 4))
    ELSE substr(_bodies, _start + 4, get_byte(_bodies, _start + 2) & 31) END, 'UTF8');

-- All but the first begin at these positions, counted from 0. With null, each has one message.
CREATE FUNCTION pieces(_whole addition, _bodies bytea, _starts integer[]) RETURNS SETOF addition
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _piece addition := _whole;
    _sizes bytea := _whole.sizes;
    _keys text[] := _whole.keys;
    _quantity integer := quantity_of(_sizes);
    _first integer := 0;
    _size integer := 0;
BEGIN
    FOR _n IN 1 .. _quantity LOOP
        _size := _size + get_byte(_sizes, 2 * _n - 2) * 256 + get_byte(_sizes, 2 * _n - 1);
        CONTINUE WHEN _n < _quantity AND _n <> ALL (_starts);
        _piece.skipped := _first;
        _piece.size := _size;
        _piece.id := CASE WHEN _n = _first + 1 THEN id_at(_bodies, _piece.start) ELSE '' END;
        _piece.key := CASE WHEN _n = _first + 1 THEN _keys[_n] END;
        _piece.keys := CASE WHEN _n > _first + 1 THEN _keys[_first + 1 : _n] END;
        _piece.sizes := CASE WHEN _n > _first + 1
            THEN substr(_sizes, 2 * _first + 1, 2 * (_n - _first)) END;
        RETURN NEXT _piece;
        _piece.start := _piece.start + _size;
        _first := _n;
        _size := 0;
    END LOOP;
END $$;

CREATE FUNCTION as_addition(_row messages, OUT whole addition) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    whole.start := 1;
    whole.sizes := _row.sizes;
    whole.keys := _row.keys;
END $$;

-- Replaces a bundle's row by its `pieces`, and returns their rows in order.
CREATE FUNCTION cut(_row_id tid, _starts integer[]) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    _row messages;
    _packed bytea;
    _rows tid[];
BEGIN
    DELETE FROM messages WHERE ctid = _row_id RETURNING * INTO _row;
    _packed := _row.envelope || '';  -- Read once, and not for each piece.
    WITH added AS (
        INSERT INTO messages (
            pipe, state, place, rank, sent_at, claimed_in, strikes, groups, lane,
            seq, id, key, quantity, sizes, keys, envelope)
        SELECT
            _row.pipe, _row.state, _row.place, _row.rank, _row.sent_at, _row.claimed_in,
            _row.strikes, _row.groups, _row.lane,
            _row.seq + skipped, id, key, quantity_of(sizes), sizes, keys, substr(_packed, start, size)
        FROM pieces(as_addition(_row), _packed, _starts) RETURNING ctid
    )
    SELECT array_agg(ctid) INTO _rows FROM added;
    RETURN _rows;
END $$;

-- Gives each message with one of these ids a row of its own. Returns the rows that result.
CREATE FUNCTION cut_out(_row_id tid, _ids jsonb) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    _starts integer[] := ARRAY(
        SELECT unnest(ARRAY[piece.skipped, piece.skipped + 1])
        FROM messages, pieces(as_addition(messages), envelope || '', NULL) AS piece
        WHERE ctid = _row_id AND _ids ? piece.id);
BEGIN
    RETURN CASE WHEN _starts <> '{}' THEN cut(_row_id, _starts) END;
END $$;

-- What a reply has for a row: its envelope, or a MessagePack map from its sizes to its envelopes.
CREATE FUNCTION framed(_sizes bytea, _envelope bytea) RETURNS bytea LANGUAGE sql IMMUTABLE
RETURN CASE WHEN _sizes IS NULL THEN _envelope
    ELSE decode('81c6', 'hex') || int4send(octet_length(_sizes)) || _sizes
        || decode('c6', 'hex') || int4send(octet_length(_envelope)) || _envelope END;
