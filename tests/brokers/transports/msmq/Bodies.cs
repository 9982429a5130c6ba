// "write FOLDER" saves each value as XmlMessageFormatter writes it.
// "read FOLDER" reads each file as that value's type, and says whether it holds the same value.
using System;
using System.Collections;
using System.Collections.Generic;
using System.IO;
using System.Linq;
using System.Messaging;
using System.Xml;
using System.Xml.Serialization;

public enum Colour { Red, Green }

[XmlInclude(typeof(Gift))]
public class Line { public string Sku; public int Qty; }

public class Gift : Line { public string To; }

public class Order
{
    public int Id;
    public string Note;
    public int? Rank;
    public List<Line> Lines;
    public List<string> Tags;
}

public class Everything
{
    public string Blank;
    public bool Paid;
    public decimal Price;
    public DateTime Day;
    public Guid Key;
    public byte[] Photo;
    public Colour Colour;
    public Line First;
    public Line Second;
    public long[] Serials;
    public double[] Weights;
    public List<List<string>> Table;
    public object Extra;
}

public class Record { public int Id; public string Name; public int[] Sizes; }

static class Bodies
{
    static readonly Guid Key = new Guid("01234567-89ab-cdef-0123-456789abcdef");
    static readonly DateTime Day = new DateTime(2024, 2, 29);
    static readonly DateTime Moment = new DateTime(2024, 2, 29, 13, 14, 15, DateTimeKind.Utc);
    static readonly Line A = new Line { Sku = "A", Qty = 2 };

    static readonly Dictionary<string, object> Values = new Dictionary<string, object> {
        { "text", "café 日本 😀" },
        { "empty", "" },
        { "spaces", "   " },
        { "line_end", "\r\n" },
        { "padded", " x " },
        { "markup", "a<b>&\"c'\nd\r\ne\tf\rg]]>&#x1;" },
        { "control", "a\u0001b\u0000c\uffff" },
        { "bool", true },
        { "int", -42 },
        { "long", 9007199254740993L },
        { "small_long", 5L },
        { "double", 0.1 },
        { "big_double", 1e21 },
        { "infinity", double.NegativeInfinity },
        { "nan", double.NaN },
        { "decimal", 12.50m },
        { "utc", Moment.AddTicks(1234560) },
        { "local", Moment.ToLocalTime() },
        { "unspecified", DateTime.SpecifyKind(Moment, DateTimeKind.Unspecified) },
        { "day", Day },
        { "guid", Key },
        { "bytes", new byte[] { 0, 1, 254, 255 } },
        { "enum", Colour.Green },
        { "strings", new[] { "a", "", null, " " } },
        { "ints", new int?[] { 1, null } },
        { "longs", new[] { 1L, 1L << 40 } },
        { "no_longs", new long[0] },
        { "doubles", new[] { 1, 2.5 } },
        { "jagged", new[] { new int[0], new[] { 1 } } },
        { "mixed", new object[] { 1, "a", null, Key, true } },
        { "lines", new[] { A } },
        { "record", new Record { Id = 1, Name = "n", Sizes = new[] { 2 } } },
        { "order", new Order {
            Id = 7,
            Lines = new List<Line> { A, new Line { Sku = "B", Qty = 1 } },
            Tags = new List<string>(),
        } },
        { "everything", new Everything {
            Blank = " ", Paid = true, Price = 0.10m, Day = Day, Key = Key, Photo = new byte[] { 255 },
            Colour = Colour.Green, First = A, Second = new Gift { Sku = "G", Qty = 1, To = "Ann" },
            Serials = new[] { 1L }, Weights = new[] { 1.0, 2.0 },
            Table = new List<List<string>> { new List<string> { "a" } }, Extra = 3,
        } },
    };

    static void Main(string[] arguments)
    {
        foreach (var pair in Values) {
            var path = Path.Combine(arguments[1], pair.Key + ".xml");
            var formatter = new XmlMessageFormatter(new[] { pair.Value.GetType() });
            var message = new Message();
            if (arguments[0] == "write") {
                formatter.Write(message, pair.Value);
                File.WriteAllBytes(path, ((MemoryStream)message.BodyStream).ToArray());
            } else {
                message.BodyStream = new MemoryStream(File.ReadAllBytes(path));
                // Mono's formatter refuses the control characters that it writes itself.
                // An XmlTextReader accepts them, and is what .NET Framework's formatter uses.
                var read = Describe(pair.Key == "control"
                    ? new XmlSerializer(typeof(string)).Deserialize(new XmlTextReader(message.BodyStream))
                    : formatter.Read(message));
                Console.WriteLine(pair.Key + " " + (read == Describe(pair.Value) ? "same" : read));
            }
        }
    }

    static string Describe(object value)
    {
        if (value == null) return "null";
        var type = value.GetType();
        if (value is string) return "'" + string.Join(".", ((string)value).Select(c => (int)c)) + "'";
        if (value is DateTime) return ((DateTime)value).ToString("o");
        if (value is double) return ((double)value).ToString("R");
        if (type.IsValueType) return type.Name + ":" + value;
        var parts = value is IEnumerable
            ? ((IEnumerable)value).Cast<object>()
            : type.GetFields().Select(field => field.GetValue(value));
        return type.Name + "(" + string.Join(",", parts.Select(Describe)) + ")";
    }
}
