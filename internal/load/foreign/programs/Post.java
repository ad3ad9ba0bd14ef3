import java.io.BufferedReader;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.ArrayList;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import javax.net.ssl.SSLContext;
import javax.net.ssl.TrustManagerFactory;

/** POSTs with Java's HttpClient. See ../doc.go for the arguments, input and output. */
public class Post {
  static volatile boolean calling;
  static int thinkMs, timeoutMs;

  public static void main(String[] args) throws Exception {
    var body = HttpRequest.BodyPublishers.ofString("{\"item\":\"tea\"}");
    var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
    var tls = trusting(args[1]);
    int connections = Integer.parseInt(args[2]), callers = Integer.parseInt(args[3]);
    thinkMs = Integer.parseInt(args[4]);
    timeoutMs = Integer.parseInt(args[5]);

    var clients = new ArrayList<HttpClient>();
    for (int i = 0; i < connections; i++) {
      clients.add(HttpClient.newBuilder().sslContext(tls).proxy(HttpClient.Builder.NO_PROXY).build());
    }
    var loops = new ArrayList<Thread>();
    var input = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = input.readLine()) != null; ) {
      if (line.equals("call") && !calling) {
        calling = true;
        for (int i = 0; i < connections * callers; i++) {
          var client = clients.get(i % connections);
          var loop = new Thread(() -> loop(client, request));
          loops.add(loop);
          loop.start();
        }
      } else if (line.equals("pause")) {
        calling = false;
        for (var loop : loops) loop.join();
        loops.clear();
        System.out.println("paused");
      }
    }
    System.exit(0);
  }

  static void loop(HttpClient client, HttpRequest request) {
    try {
      while (calling) {
        try {
          post(client, request);
          System.out.println("ok");
        } catch (IOException e) {
          // A message may begin with the connection's address, which would make each one unique.
          System.out.println("failed " + String.valueOf(e.getMessage()).replaceFirst("^/\\S+ ", ""));
          Thread.sleep(10); // or a client that fails at once would inflate the count
        }
        if (thinkMs > 0) Thread.sleep(ThreadLocalRandom.current().nextInt(thinkMs));
      }
    } catch (InterruptedException e) {
      throw new AssertionError("nothing interrupts a loop", e);
    }
  }

  static void post(HttpClient client, HttpRequest request) throws IOException, InterruptedException {
    HttpResponse<Void> response;
    try {
      // In 17.0.15 a request that races with a GOAWAY can wait for ever.
      response = client.sendAsync(request, HttpResponse.BodyHandlers.discarding()).get(timeoutMs, TimeUnit.MILLISECONDS);
    } catch (ExecutionException e) {
      throw new IOException(e.getCause().getMessage());
    } catch (TimeoutException e) {
      throw new IOException("no answer in time");
    }
    if (response.version() != HttpClient.Version.HTTP_2 || response.statusCode() >= 300) {
      throw new IOException("got " + response.version() + " " + response.statusCode());
    }
  }

  static SSLContext trusting(String certFile) throws Exception {
    var store = KeyStore.getInstance(KeyStore.getDefaultType());
    store.load(null, null);
    try (var pem = new FileInputStream(certFile)) {
      store.setCertificateEntry("service", CertificateFactory.getInstance("X.509").generateCertificate(pem));
    }
    var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
    trust.init(store);
    var tls = SSLContext.getInstance("TLS");
    tls.init(null, trust.getTrustManagers(), null);
    return tls;
  }
}
