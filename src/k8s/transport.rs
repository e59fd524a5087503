//! HTTP to one API server: HTTP/2 with pings, as many connections as the streams need, and a
//! credential that can be swapped under running watches. It never retries; queues do.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::{Frame, Incoming};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::middleware::{AuthLayer, BaseUriLayer, ExtraHeadersLayer};
use kube::client::{Body, ConfigExt};
use parking_lot::{Mutex, RwLock};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::Failure;
use super::connector::{self, Connector, Connectors};

/// API servers allow as few as 100 streams on a connection.
const STREAMS_PER_LANE: usize = 90;
/// The most that we read of one answer or one watch event.
const REPLY_LIMIT: usize = 32 << 20;
/// What a server may send ahead of our reading, and so what we may have to buffer.
const WINDOW: u32 = 4 << 20;

/// One HTTP/2 connection.
type Lane = Arc<Client<Connector, Body>>;

#[derive(Default)]
pub struct Transport {
    current: RwLock<Option<Arc<Connection>>>,
    /// The shortest time in which the server has begun an answer.
    quickest: Mutex<Option<Duration>>,
}

struct Connection {
    connector: Connector,
    lanes: Mutex<Vec<Lane>>,
    exclusive: Client<Connector, Body>,
    base: BaseUriLayer,
    auth: Option<AuthLayer>,
    headers: ExtraHeadersLayer,
    replaced: CancellationToken,
}

impl Transport {
    /// Uses `config` from now on, and ends the watches that use the one before.
    pub fn configure(&self, config: Option<&kube::Config>) -> Result<(), BoxError> {
        let connection = config.map(Connection::new).transpose()?.map(Arc::new);
        if let Some(old) = std::mem::replace(&mut *self.current.write(), connection) {
            old.replaced.cancel();
        }
        Ok(())
    }

    pub fn round_trip(&self) -> Duration {
        self.quickest.lock().unwrap_or_default()
    }

    fn connection(&self) -> Result<Arc<Connection>, Failure> {
        self.current.read().clone().ok_or_else(|| Failure::Unreachable("there is no usable kubeconfig".to_owned()))
    }

    pub async fn send(
        &self,
        request: Request<Body>,
        is_watch: bool,
        most_values: usize,
    ) -> Result<Response<Reply>, Failure> {
        let connection = self.connection()?;
        let (lane, asked) = (connection.lane(), Instant::now());
        let response = connection.call(&lane, request).await?;
        let (taken, mut quickest) = (asked.elapsed(), self.quickest.lock());
        *quickest = Some(quickest.map_or(taken, |quickest| quickest.min(taken)));
        let replaced = is_watch.then(|| Box::pin(connection.replaced.clone().cancelled_owned()));
        Ok(response.map(|body| Reply { body, unbroken: 0, values: 0, most_values, replaced, _lane: lane }))
    }

    /// Sends over an HTTP/1.1 connection of its own, with no limit on the answer.
    pub async fn send_exclusive(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let connection = self.connection()?;
        connection.call(&connection.exclusive, request).await
    }
}

impl Connection {
    fn new(config: &kube::Config) -> Result<Self, BoxError> {
        // kube would panic on the first call.
        if config.cluster_url.scheme().is_none() {
            return Err("its server must start with https://".into());
        }
        // A credential plugin may ask for a login. One that gave a token need not run again to be asked for a certificate.
        let (auth, mut for_tls) = (config.auth_layer().map_err(Failure::from)?, config.clone());
        for_tls.auth_info.exec.take_if(|_| auth.is_some());
        let Connectors { multiplexed, exclusive } = connector::build(&for_tls)?;
        Ok(Self {
            connector: multiplexed,
            lanes: Mutex::default(),
            exclusive: Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(exclusive),
            base: config.base_uri_layer(),
            auth,
            headers: config.extra_headers_layer()?,
            replaced: CancellationToken::new(),
        })
    }

    /// Each open reply holds a reference to its lane, so the count of references is the count of streams.
    fn lane(&self) -> Lane {
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.iter().find(|lane| Arc::strong_count(lane) <= STREAMS_PER_LANE) {
            return lane.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_mins(10))
            .http2_keep_alive_interval(Duration::from_secs(10))
            .http2_keep_alive_timeout(Duration::from_secs(10))
            .http2_keep_alive_while_idle(true)
            .http2_initial_connection_window_size(WINDOW)
            .http2_initial_stream_window_size(WINDOW / 4)
            .build(self.connector.clone());
        let lane = Arc::new(client);
        lanes.push(lane.clone());
        lane
    }

    async fn call(
        &self,
        client: &Client<Connector, Body>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Failure> {
        let agent = http::HeaderValue::from_static(concat!("spillway/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(http::header::USER_AGENT, agent);
        let service = ServiceBuilder::new()
            .layer(&self.base)
            .option_layer(self.auth.as_ref())
            .layer(&self.headers)
            .map_err(BoxError::from)
            .service(client.clone());
        let call: Pin<Box<dyn Future<Output = Result<_, BoxError>> + Send>> = Box::pin(service.oneshot(request));
        Ok(call.await?)
    }
}

pub struct Reply {
    body: Incoming,
    /// Bytes since the last newline. Watch events end in one; other answers are a single line.
    unbroken: usize,
    values: usize,
    most_values: usize,
    replaced: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
    _lane: Lane,
}

impl hyper::body::Body for Reply {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.replaced.as_mut().is_some_and(|replaced| replaced.as_mut().poll(context).is_ready()) {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            let event_end = self.replaced.as_ref().and_then(|_| data.iter().rposition(|byte| *byte == b'\n'));
            self.unbroken = event_end.map_or(self.unbroken + data.len(), |end| data.len() - end);
            self.values =
                separators(&data[event_end.unwrap_or(0)..]) + if event_end.is_some() { 0 } else { self.values };
            if self.unbroken > REPLY_LIMIT || self.values > self.most_values {
                return Poll::Ready(Some(Err(Failure::TooLarge.into())));
            }
        }
        Poll::Ready(frame.map(|frame| frame.map_err(BoxError::from)))
    }
}

/// At least the number of values in this JSON. Counted in bytes, many of which fit one instruction.
fn separators(json: &[u8]) -> usize {
    let count = |chunk: &[u8]| {
        chunk.iter().map(|byte| u8::from(*byte == b',') | u8::from(*byte == b'{') | u8::from(*byte == b'[')).sum::<u8>()
    };
    json.chunks(128).map(|chunk| usize::from(count(chunk))).sum()
}
